//! Reads each Pod once for `cache`, and on until its last state for `churn`.

use std::{convert::Infallible, sync::Arc};

use futures::StreamExt;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Time};
use kube::runtime::controller::{Action, Controller};
use kube::{Api, Client, ResourceExt};

use crate::{Settings, Tally, cached, workers};

struct Context {
    first: Tally,
    last: Tally,
    last_start: Option<Time>,
}

async fn reconcile(pod: Arc<Pod>, context: Arc<Context>) -> Result<Action, Infallible> {
    if let Some(status) = &pod.status {
        let (name, ip) = (pod.name_any(), status.pod_ip.as_deref().unwrap_or_default());
        context.first.add(&name, ip);
        if context.last_start.is_some() && status.start_time == context.last_start {
            context.last.add(&name, ip);
        }
    }
    Ok(Action::await_change())
}

pub async fn run(client: Client, given: Settings) {
    let (store, changes) = cached::<Pod>(match &given.namespace {
        Some(namespace) => Api::namespaced(client, namespace),
        None => Api::all(client),
    });
    let context = Context {
        first: Tally::new(given.count, if given.workload == "churn" { "ready" } else { "done" }),
        last: Tally::new(given.count, "done"),
        last_start: given.last,
    };
    Controller::for_stream(changes, store)
        .with_config(workers())
        .run(reconcile, |_, _, _| Action::await_change(), Arc::new(context))
        .for_each(|_| async {})
        .await;
}
