//! Does what examples/webapp does. It applies a child only if its cached copy differs.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::{StreamExt, stream};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Secret, Service};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::runtime::controller::{Action, Controller};
use kube::runtime::reflector::{ObjectRef, Store};
use kube::{Api, Client, CustomResource, Resource, ResourceExt, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::signal::unix::{SignalKind, signal};

use crate::{Settings, Tally, cached, workers};

const DIGEST: &str = "web.example.com/secret-digest";

#[derive(CustomResource, Clone, Debug, Deserialize, Serialize)]
#[kube(group = "web.example.com", version = "v1", kind = "WebApp", namespaced)]
#[kube(status = "WebAppStatus", schema = "disabled")]
#[serde(rename_all = "camelCase")]
pub struct WebAppSpec {
    image: String,
    secret_name: String,
    replicas: i32,
    port: Option<i32>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WebAppStatus {
    ready_replicas: i32,
    observed_generation: Option<i64>,
    conditions: Vec<Condition>,
}

struct Context {
    client: Client,
    namespace: String,
    secrets: Store<Secret>,
    deployments: Store<Deployment>,
    services: Store<Service>,
    /// The WebApps that have read each Secret. A store has no indexes.
    readers: Mutex<HashMap<String, HashSet<ObjectRef<WebApp>>>>,
    reconciled: Tally,
}

pub async fn run(client: Client, given: Settings) {
    let namespace = given.namespace.expect("the operator needs a namespace");
    let (apps, app_changes) = cached::<WebApp>(Api::namespaced(client.clone(), &namespace));
    let (secrets, secret_changes) = cached(Api::namespaced(client.clone(), &namespace));
    let (deployments, deployment_changes) = cached(Api::namespaced(client.clone(), &namespace));
    let (services, service_changes) = cached(Api::namespaced(client.clone(), &namespace));
    let context = Arc::new(Context {
        client,
        namespace,
        secrets,
        deployments,
        services,
        readers: Mutex::default(),
        reconciled: Tally::new(given.count, "reconciled"),
    });

    let (for_secrets, for_resyncs) = (context.clone(), context.clone());
    let readers = move |secret: Secret| {
        for_secrets.readers.lock().unwrap().get(&secret.name_any()).cloned().unwrap_or_default()
    };
    let mut signals = signal(SignalKind::user_defined1()).expect("cannot listen for SIGUSR1");
    let resyncs = stream::poll_fn(move |task| signals.poll_recv(task))
        .map(move |()| for_resyncs.reconciled.restart("resynced"));
    let retry = |_, error: &kube::Error, _| {
        eprintln!("{error}");
        Action::requeue(Duration::from_secs(1))
    };
    Controller::for_stream(app_changes, apps)
        .with_config(workers())
        .owns_stream(deployment_changes)
        .owns_stream(service_changes)
        .watches_stream(secret_changes, readers)
        .reconcile_all_on(resyncs)
        .run(reconcile, retry, context)
        .for_each(|_| async {})
        .await;
}

async fn reconcile(app: Arc<WebApp>, context: Arc<Context>) -> Result<Action> {
    // The controller waits only for the store of its own kind.
    let _ = context.secrets.wait_until_ready().await;
    let _ = context.deployments.wait_until_ready().await;
    let _ = context.services.wait_until_ready().await;

    let before = app.status.clone().unwrap_or_default();
    let (mut status, generation) = (before.clone(), app.metadata.generation);
    let (reason, message) = converge(&app, &context, &mut status).await?;
    let truth = if reason == "Reconciled" { "True" } else { "False" };
    let unchanged =
        before.conditions.iter().find(|old| old.type_ == "Ready" && old.status == truth);
    status.observed_generation = generation;
    status.conditions.retain(|other| other.type_ != "Ready");
    status.conditions.push(Condition {
        type_: "Ready".into(),
        status: truth.into(),
        reason: reason.into(),
        message,
        observed_generation: generation,
        last_transition_time: unchanged
            .map_or_else(|| Time(Timestamp::now()), |old| old.last_transition_time.clone()),
    });
    if status != before {
        let api = Api::<WebApp>::namespaced(context.client.clone(), &context.namespace);
        let patch = Patch::Merge(json!({"status": status}));
        api.patch_status(&app.name_any(), &PatchParams::default(), &patch).await?;
    }
    context.reconciled.add(&app.name_any(), "");
    Ok(Action::await_change())
}

async fn converge(
    app: &WebApp,
    context: &Context,
    status: &mut WebAppStatus,
) -> Result<(&'static str, String)> {
    let (name, namespace, spec) = (app.name_any(), &context.namespace, &app.spec);
    let reader = ObjectRef::from_obj(app);
    context.readers.lock().unwrap().entry(spec.secret_name.clone()).or_default().insert(reader);
    let Some(secret) = context.secrets.get(&ObjectRef::new(&spec.secret_name).within(namespace))
    else {
        return Ok(("SecretMissing", "its Secret does not exist".into()));
    };
    let (digest, params) = (digest_of(&secret), PatchParams::apply("webapp-operator").force());

    let deployment = match context.deployments.get(&ObjectRef::new(&name).within(namespace)) {
        Some(live) if deployment_fits(&live, app, &digest) == Some(true) => live,
        _ => {
            let api = Api::<Deployment>::namespaced(context.client.clone(), namespace);
            Arc::new(api.patch(&name, &params, &Patch::Apply(deployment_for(app, &digest))).await?)
        }
    };
    let services = || Api::<Service>::namespaced(context.client.clone(), namespace);
    match (spec.port, context.services.get(&ObjectRef::new(&name).within(namespace))) {
        (Some(port), Some(live)) if service_fits(&live, app, port) == Some(true) => {}
        (Some(port), _) => {
            services().patch(&name, &params, &Patch::Apply(service_for(app, port))).await?;
        }
        (None, Some(live)) if is_owned(&*live, app) => {
            services().delete(&name, &Default::default()).await?;
        }
        (None, _) => {}
    }

    let seen = deployment.status.as_ref();
    status.ready_replicas = seen.and_then(|seen| seen.ready_replicas).unwrap_or(0);
    let rolled_out = seen.is_some_and(|seen| {
        [seen.replicas, seen.updated_replicas, seen.available_replicas]
            .iter()
            .all(|count| count.unwrap_or(0) == spec.replicas)
            && seen.observed_generation >= deployment.metadata.generation
    });
    Ok(match rolled_out {
        true => ("Reconciled", String::new()),
        false => ("RollingOut", format!("Deployment {name:?} is not ready")),
    })
}

fn digest_of(secret: &Secret) -> String {
    let mut digest = Sha256::new_with_prefix(secret.uid().unwrap_or_default());
    for (name, value) in secret.data.iter().flatten() {
        digest.update(format!("{name} {} ", value.0.len()));
        digest.update(&value.0);
    }
    let halves = digest.finalize();
    let halves = halves.chunks(16).map(|half| u128::from_be_bytes(half.try_into().unwrap()));
    halves.map(|half| format!("{half:032x}")).collect()
}

fn labels_for(app: &WebApp) -> BTreeMap<String, String> {
    [("web.example.com/app".into(), app.name_any())].into()
}

fn metadata_for(app: &WebApp) -> Value {
    let mut owner = app.controller_owner_ref(&()).expect("a stored object has a UID");
    owner.block_owner_deletion = Some(true);
    json!({"name": app.name_any(), "ownerReferences": [owner]})
}

fn is_owned(child: &impl ResourceExt, app: &WebApp) -> bool {
    child.owner_references().iter().any(|owner| Some(&owner.uid) == app.metadata.uid.as_ref())
}

fn deployment_for(app: &WebApp, digest: &str) -> Value {
    let environment = json!({"secretRef": {"name": app.spec.secret_name}});
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": metadata_for(app),
        "spec": {
            "replicas": app.spec.replicas,
            "selector": {"matchLabels": labels_for(app)},
            "template": {
                "metadata": {"labels": labels_for(app), "annotations": {DIGEST: digest}},
                "spec": {
                    "containers": [{"name": "web", "image": app.spec.image, "envFrom": [environment]}],
                },
            },
        },
    })
}

/// `None` if the Deployment lacks a field that we set.
fn deployment_fits(live: &Deployment, app: &WebApp, digest: &str) -> Option<bool> {
    let spec = &live.spec;
    let (metadata, pod) = (spec.template.metadata.as_ref()?, spec.template.spec.as_ref()?);
    let container = pod.containers.iter().find(|each| each.name == "web")?;
    let secret = container.env_from.as_ref()?.first()?.secret_ref.as_ref()?;
    Some(
        is_owned(live, app)
            && spec.replicas? == app.spec.replicas
            && *metadata.labels.as_ref()? == labels_for(app)
            && metadata.annotations.as_ref()?.get(DIGEST)? == digest
            && *container.image.as_ref()? == app.spec.image
            && secret.name == app.spec.secret_name,
    )
}

fn service_for(app: &WebApp, port: i32) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": metadata_for(app),
        "spec": {
            "selector": labels_for(app),
            "ports": [{"name": "http", "protocol": "TCP", "port": 80, "targetPort": port}],
        },
    })
}

fn service_fits(live: &Service, app: &WebApp, port: i32) -> Option<bool> {
    let spec = live.spec.as_ref()?;
    let http = spec.ports.as_ref()?.iter().find(|each| each.port == 80)?;
    Some(
        is_owned(live, app)
            && *spec.selector.as_ref()? == labels_for(app)
            && *http.target_port.as_ref()? == IntOrString::Int(port),
    )
}
