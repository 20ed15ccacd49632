// The controller-runtime contender. The harness names the workload in the variable BENCHMARK.
package main

import (
	"encoding/json"
	"fmt"
	"hash/crc32"
	"os"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/cache"
	"sigs.k8s.io/controller-runtime/pkg/config"
	"sigs.k8s.io/controller-runtime/pkg/log/zap"
	metricsserver "sigs.k8s.io/controller-runtime/pkg/metrics/server"
)

const workers = 4

type settings struct {
	Workload  string
	Namespace string
	Count     int
	Last      time.Time
}

func main() {
	var given settings
	must(json.Unmarshal([]byte(os.Getenv("BENCHMARK")), &given))
	ctrl.SetLogger(zap.New())

	scheme := runtime.NewScheme()
	must(clientgoscheme.AddToScheme(scheme))
	addWebApps(scheme)
	options := ctrl.Options{
		Scheme:     scheme,
		Cache:      cache.Options{DefaultTransform: cache.TransformStripManagedFields()},
		Controller: config.Controller{MaxConcurrentReconciles: workers, CacheSyncTimeout: time.Hour},
		Metrics:    metricsserver.Options{BindAddress: "0"},
	}
	if given.Namespace != "" {
		options.Cache.DefaultNamespaces = map[string]cache.Config{given.Namespace: {}}
	}
	setUp := setUpPods
	if given.Workload == "operator" {
		setUp = setUpWebApps
		options.Metrics.BindAddress = "127.0.0.1:0"
	}
	cluster := ctrl.GetConfigOrDie()
	cluster.QPS = -1
	manager, err := ctrl.NewManager(cluster, options)
	must(err)
	must(setUp(manager, given))
	must(manager.Start(ctrl.SetupSignalHandler()))
}

func must(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// A tally proves that a field of each object was read, as Tally in probe.py does.
type tally struct {
	mutex    sync.Mutex
	event    string
	count    int
	names    map[string]struct{}
	checksum uint64
}

func newTally(count int, event string) *tally {
	return &tally{event: event, count: count, names: map[string]struct{}{}}
}

func (t *tally) add(name, value string) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if _, seen := t.names[name]; seen {
		return
	}
	t.names[name] = struct{}{}
	t.checksum += uint64(crc32.ChecksumIEEE([]byte(name + " " + value)))
	if len(t.names) == t.count {
		fmt.Printf("\n@benchmark {\"event\": %q, \"checksum\": %d}\n", t.event, t.checksum)
	}
}
