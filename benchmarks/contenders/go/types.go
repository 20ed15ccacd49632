package main

import (
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

type WebAppSpec struct {
	Image      string `json:"image"`
	SecretName string `json:"secretName"`
	Replicas   int32  `json:"replicas"`
	Port       int32  `json:"port,omitempty"`
}

type WebAppStatus struct {
	ReadyReplicas      int32              `json:"readyReplicas"`
	ObservedGeneration int64              `json:"observedGeneration,omitempty"`
	Conditions         []metav1.Condition `json:"conditions,omitempty"`
}

type WebApp struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`
	Spec              WebAppSpec   `json:"spec"`
	Status            WebAppStatus `json:"status,omitempty"`
}

type WebAppList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`
	Items           []WebApp `json:"items"`
}

func addWebApps(scheme *runtime.Scheme) {
	version := schema.GroupVersion{Group: "web.example.com", Version: "v1"}
	scheme.AddKnownTypes(version, &WebApp{}, &WebAppList{})
	metav1.AddToGroupVersion(scheme, version)
}

func (app *WebApp) DeepCopy() *WebApp {
	made := *app
	app.ObjectMeta.DeepCopyInto(&made.ObjectMeta)
	made.Status.Conditions = slices.Clone(app.Status.Conditions)
	return &made
}

func (app *WebApp) DeepCopyObject() runtime.Object { return app.DeepCopy() }

func (list *WebAppList) DeepCopyObject() runtime.Object {
	made := *list
	list.ListMeta.DeepCopyInto(&made.ListMeta)
	made.Items = make([]WebApp, len(list.Items))
	for i := range list.Items {
		made.Items[i] = *list.Items[i].DeepCopy()
	}
	return &made
}
