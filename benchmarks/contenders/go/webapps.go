package main

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"os"
	"os/signal"
	"slices"
	"sync/atomic"
	"syscall"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/source"
)

const secretIndex = ".spec.secretName"

// webApps does what examples/webapp does. It compares with its cache, and writes only differences.
type webApps struct {
	client.Client
	reconciled atomic.Pointer[tally]
}

func setUpWebApps(manager ctrl.Manager, given settings) error {
	r := &webApps{Client: manager.GetClient()}
	r.reconciled.Store(newTally(given.Count, "reconciled"))
	secretOf := func(app client.Object) []string { return []string{app.(*WebApp).Spec.SecretName} }
	err := manager.GetFieldIndexer().IndexField(context.Background(), &WebApp{}, secretIndex, secretOf)
	if err != nil {
		return err
	}

	signals, resyncs := make(chan os.Signal, 1), make(chan event.GenericEvent)
	signal.Notify(signals, syscall.SIGUSR1)
	go func() {
		for range signals {
			r.reconciled.Store(newTally(given.Count, "resynced"))
			resyncs <- event.GenericEvent{Object: &WebApp{}}
		}
	}()
	all := func(ctx context.Context, _ client.Object) []ctrl.Request { return r.requests(ctx) }
	readers := func(ctx context.Context, secret client.Object) []ctrl.Request {
		reading := client.MatchingFields{secretIndex: secret.GetName()}
		return r.requests(ctx, client.InNamespace(secret.GetNamespace()), reading)
	}
	return ctrl.NewControllerManagedBy(manager).
		For(&WebApp{}).
		Owns(&appsv1.Deployment{}).
		Owns(&corev1.Service{}).
		Watches(&corev1.Secret{}, handler.EnqueueRequestsFromMapFunc(readers)).
		WatchesRawSource(source.Channel(resyncs, handler.EnqueueRequestsFromMapFunc(all))).
		Complete(r)
}

func (r *webApps) requests(ctx context.Context, options ...client.ListOption) []ctrl.Request {
	var apps WebAppList
	must(r.List(ctx, &apps, append(options, client.UnsafeDisableDeepCopy)...))
	requests := make([]ctrl.Request, len(apps.Items))
	for i := range apps.Items {
		requests[i].NamespacedName = client.ObjectKeyFromObject(&apps.Items[i])
	}
	return requests
}

func (r *webApps) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	app := &WebApp{}
	if err := r.Get(ctx, request.NamespacedName, app); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	before := app.DeepCopy()
	reason, message, err := r.converge(ctx, app)
	if apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) {
		return ctrl.Result{}, nil // The cache is behind, and the event that it lacks wakes this key.
	} else if err != nil {
		return ctrl.Result{}, err
	}
	ready := metav1.Condition{Type: "Ready", Status: metav1.ConditionFalse, Reason: reason, Message: message}
	if reason == "Reconciled" {
		ready.Status = metav1.ConditionTrue
	}
	ready.ObservedGeneration, app.Status.ObservedGeneration = app.Generation, app.Generation
	meta.SetStatusCondition(&app.Status.Conditions, ready)
	if !equality.Semantic.DeepEqual(before.Status, app.Status) {
		if err := r.Status().Patch(ctx, app, client.MergeFrom(before)); err != nil {
			return ctrl.Result{}, err
		}
	}
	r.reconciled.Load().add(app.Name, "")
	return ctrl.Result{}, nil
}

func (r *webApps) converge(ctx context.Context, app *WebApp) (reason, message string, err error) {
	secret := &corev1.Secret{}
	err = r.Get(ctx, client.ObjectKey{Namespace: app.Namespace, Name: app.Spec.SecretName}, secret)
	if err != nil {
		return "SecretMissing", "its Secret does not exist", client.IgnoreNotFound(err)
	}
	named := metav1.ObjectMeta{Namespace: app.Namespace, Name: app.Name}
	deployment, service := &appsv1.Deployment{ObjectMeta: named}, &corev1.Service{ObjectMeta: named}
	_, err = ctrl.CreateOrUpdate(ctx, r.Client, deployment, func() error {
		shapeDeployment(deployment, app, secret)
		return ctrl.SetControllerReference(app, deployment, r.Scheme())
	})
	if err != nil {
		return
	}
	if app.Spec.Port != 0 {
		_, err = ctrl.CreateOrUpdate(ctx, r.Client, service, func() error {
			target := intstr.FromInt32(app.Spec.Port)
			service.Spec.Selector = labelsFor(app)
			service.Spec.Ports = []corev1.ServicePort{{Name: "http", Protocol: "TCP", Port: 80, TargetPort: target}}
			return ctrl.SetControllerReference(app, service, r.Scheme())
		})
	} else if r.Get(ctx, client.ObjectKeyFromObject(app), service) == nil && metav1.IsControlledBy(service, app) {
		err = client.IgnoreNotFound(r.Delete(ctx, service))
	}
	status, wanted := deployment.Status, app.Spec.Replicas
	app.Status.ReadyReplicas = status.ReadyReplicas
	if status.ObservedGeneration < deployment.Generation || status.UpdatedReplicas < wanted ||
		status.Replicas > status.UpdatedReplicas || status.AvailableReplicas < wanted {
		return "RollingOut", fmt.Sprintf("Deployment %q is not ready", app.Name), err
	}
	return "Reconciled", "", err
}

func labelsFor(app *WebApp) map[string]string {
	return map[string]string{"web.example.com/app": app.Name}
}

// shapeDeployment leaves the server's defaults in place, or every run would see a difference.
func shapeDeployment(deployment *appsv1.Deployment, app *WebApp, secret *corev1.Secret) {
	digest := sha256.New()
	digest.Write([]byte(secret.UID))
	for _, name := range slices.Sorted(maps.Keys(secret.Data)) {
		fmt.Fprintf(digest, "%q%q", name, secret.Data[name])
	}
	spec := &deployment.Spec
	spec.Replicas = &app.Spec.Replicas
	spec.Selector = &metav1.LabelSelector{MatchLabels: labelsFor(app)}
	spec.Template.Labels = labelsFor(app)
	metav1.SetMetaDataAnnotation(&spec.Template.ObjectMeta, "web.example.com/secret-digest", fmt.Sprintf("%x", digest.Sum(nil)))
	pod := &spec.Template.Spec
	place := slices.IndexFunc(pod.Containers, func(each corev1.Container) bool { return each.Name == "web" })
	if place < 0 {
		place, pod.Containers = len(pod.Containers), append(pod.Containers, corev1.Container{Name: "web"})
	}
	reference := corev1.LocalObjectReference{Name: app.Spec.SecretName}
	pod.Containers[place].Image = app.Spec.Image
	pod.Containers[place].EnvFrom = []corev1.EnvFromSource{{SecretRef: &corev1.SecretEnvSource{LocalObjectReference: reference}}}
}
