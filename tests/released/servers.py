"""One of each HTTP server, on loopback, in a way that every release can start."""

import contextlib

import trustme

import controllerkit as ck
from controllerkit.admission import Mutator, Validator, Webhooks
from controllerkit.inventory import Container, Server


@contextlib.asynccontextmanager
async def probes(folder):
    async with ck.Manager(ck.Reconciler("idle", print), http="127.0.0.1:0") as manager:
        yield f"http://{manager.http}"


@contextlib.asynccontextmanager
async def inventory(folder):
    async with Container() as container, Server(container, "0") as server:
        yield server.url


@contextlib.asynccontextmanager
async def webhooks(folder):
    leaf = trustme.CA().issue_cert("127.0.0.1")
    leaf.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    leaf.private_key_pem.write_to_path(folder / "tls.key")
    hooks = (sort("v1/Pod", lambda *_: None, name="hook") for sort in (Validator, Mutator))
    async with Webhooks(*hooks, host="127.0.0.1", port=0, cert_dir=folder) as server:
        yield f"https://127.0.0.1:{server.port}"


SERVERS = {server.__name__: server for server in (probes, inventory, webhooks)}
