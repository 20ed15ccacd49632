//! The kube-rs contender. The harness names the workload in the variable BENCHMARK.

mod pods;
mod webapps;

use std::{collections::HashSet, fmt::Debug, sync::Mutex};

use futures::Stream;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::runtime::{WatchStreamExt, controller, reflector, reflector::Store, watcher};
use kube::{Api, Client, Resource};
use serde::{Deserialize, de::DeserializeOwned};

const WORKERS: u16 = 4;

#[derive(Deserialize)]
struct Settings {
    workload: String,
    namespace: Option<String>,
    count: usize,
    last: Option<Time>,
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let given: Settings = serde_json::from_str(&std::env::var("BENCHMARK")?)?;
    let client = Client::try_default().await?;
    match given.workload.as_str() {
        "operator" => webapps::run(client, given).await,
        _ => pods::run(client, given).await,
    }
    Ok(())
}

fn workers() -> controller::Config {
    controller::Config::default().concurrency(WORKERS)
}

/// A cache without `managedFields`, and the stream of changed objects that fills it.
fn cached<K>(api: Api<K>) -> (Store<K>, impl Stream<Item = watcher::Result<K>> + Send + 'static)
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + Sync + 'static,
{
    let (store, writer) = reflector::store();
    let changes = watcher(api, watcher::Config::default())
        .default_backoff()
        .modify(|object| object.meta_mut().managed_fields = None)
        .reflect(writer)
        .touched_objects();
    (store, changes)
}

/// Proof that a field of each object was read, as `Tally` in probe.py is.
struct Tally {
    count: usize,
    state: Mutex<(&'static str, HashSet<String>, u64)>,
}

impl Tally {
    fn new(count: usize, event: &'static str) -> Self {
        Self { count, state: Mutex::new((event, HashSet::new(), 0)) }
    }

    fn restart(&self, event: &'static str) {
        *self.state.lock().unwrap() = (event, HashSet::new(), 0);
    }

    fn add(&self, name: &str, value: &str) {
        let (event, names, checksum) = &mut *self.state.lock().unwrap();
        if names.contains(name) {
            return;
        }
        names.insert(name.to_owned());
        *checksum += u64::from(crc32fast::hash(format!("{name} {value}").as_bytes()));
        if names.len() == self.count {
            println!("\n@benchmark {{\"event\": \"{event}\", \"checksum\": {checksum}}}");
        }
    }
}
