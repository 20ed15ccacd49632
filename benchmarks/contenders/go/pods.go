package main

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
)

// setUpPods reads each Pod once for `cache`, and on until its last state for `churn`.
func setUpPods(manager ctrl.Manager, given settings) error {
	first, last := newTally(given.Count, "done"), newTally(given.Count, "done")
	churning := given.Workload == "churn"
	if churning {
		first.event = "ready"
	}
	reader := manager.GetClient()
	read := func(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
		var pod corev1.Pod
		if err := reader.Get(ctx, request.NamespacedName, &pod); err != nil {
			return ctrl.Result{}, client.IgnoreNotFound(err)
		}
		first.add(pod.Name, pod.Status.PodIP)
		if churning && pod.Status.StartTime.Time.Equal(given.Last) {
			last.add(pod.Name, pod.Status.PodIP)
		}
		return ctrl.Result{}, nil
	}
	return ctrl.NewControllerManagedBy(manager).For(&corev1.Pod{}).Complete(reconcile.Func(read))
}
