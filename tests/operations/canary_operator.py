"""An operator that reads a Secret in every way, and lets it slip in every way. Each Canary's
name says how. The Secret of the same name has a value of its own, so no way covers for another.
"""

import asyncio
import base64
import json
import logging
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from urllib.parse import quote

import structlog
from kubernetes_asyncio.client import CoreV1Api, V1Secret
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

import controllerkit as ck
from controllerkit.kinds.core.v1 import Secret

logging.basicConfig(level="INFO")
provider = TracerProvider()
provider.add_span_processor(SimpleSpanProcessor(ConsoleSpanExporter(out=sys.stderr)))
trace.set_tracer_provider(provider)


class CanaryStatus(ck.Struct):
    conditions: list[ck.Condition] = []


class Canary(ck.Resource, api_version="masking.example.com/v1", plural="canaries"):
    status: CanaryStatus | None = None


def value_for(name):
    return f'{os.environ["CANARY"]}"\\é {name}'


def shout(log, value):
    text = (
        f"{value} {value!r} {json.dumps(value)} {quote(value)} {base64.b64encode(value.encode())}"
    )
    log.info(text, field={"nested": [value.encode()]})
    structlog.get_logger().info("own structlog", text=text)
    logging.info("own logging %s", text)
    try:
        raise ValueError(text)
    except ValueError:
        log.exception("caught")
        logging.exception("caught")


async def cached(ctx, key):
    return (await ctx.get(Secret, key)).data["k"].decode()


async def read(ctx, key):
    match key.name:
        case "dict":
            encoded = (found := await ctx.client.get("v1/Secret", key))["data"]["k"]
        case "model":
            encoded = (found := await ctx.client.get(V1Secret, key)).data["k"]
        case "api":
            found = await ctx.client.api(CoreV1Api).read_namespaced_secret(key.name, key.namespace)
            encoded = found.data["k"]
        case "listed":
            found = await ctx.list(Secret, ck.ListOptions(key.namespace))
            return value_for(key.name)
        case "applied" | "created":
            metadata = ck.ObjectMeta(name=f"new-{key.name}", namespace=key.namespace)
            secret = Secret(metadata=metadata, string_data={"k": value_for(key.name)})
            await (ctx.apply if key.name == "applied" else ctx.client.create)(secret)
            return value_for(key.name)
        case _:
            return await cached(ctx, key)
    ctx.log.info(f"found {found}", found=found)
    return base64.b64decode(encoded).decode()


async def given_a_secret(ctx, value):
    shout(ctx.log, value)
    raise ck.PermanentError("the task failed") from OSError(value)


def reads_a_secret(ctx, key):
    value = ctx.client.get(Secret, key).data["k"].decode()
    shout(ctx.log, value)
    return value


async def reconcile(key, ctx):
    if (canary := await ctx.get(Canary, key)) is None:
        return
    async with ctx.status(canary, condition="Ready") as status:
        if key.name == "result":
            if not (task := ctx.ensure_task("read", reads_a_secret, key)).done:
                raise ck.NotReady("Reading")
            raise ValueError(task.result)
        shout(ctx.log, value := await read(ctx, key))
        ctx.event(canary, "Shouted", "x" * 1010 + value)  # It is cut inside the value.
        ck.set_condition(status, "Told", True, "Told", value)
        status.conditions = [each for each in status.conditions if each.type != "ByHand"]
        status.conditions.append(ck.Condition(type="ByHand", status="True", message=value))
        match key.name:
            case "job":
                container = {"name": "a", "image": "a", "env": [{"name": "P", "value": value}]}
                pod = {"spec": {"restartPolicy": "Never", "containers": [container]}}
                # An old server's quote is so long that only its start and its end are kept.
                pod["metadata"] = {"annotations": {"p": value}}
                job = {"apiVersion": "batch/v1", "kind": "Job", "spec": {"template": pod}}
                job["metadata"] = {"name": "job", "namespace": key.namespace}
                await ctx.apply(job)
                container["image"] = "b"  # The server refuses this, and quotes the template.
                await ctx.apply(job)
            case "waits":
                raise ck.NotReady("Waiting", value)
            case "permanent":
                raise ck.PermanentError(value)
            case "process":
                subprocess.run(["false", value], check=True)
            case "group":
                raise ExceptionGroup(value, [KeyError(value)])
            case "task":
                ctx.ensure_task("shout", given_a_secret, value)
                raise ck.NotReady("Shouting")
        raise ValueError(value)


async def cleanup(canary, ctx):
    shout(ctx.log, value := await cached(ctx, ck.Key.of(canary)))
    raise ValueError(value)


def in_a_thread(key, ctx):
    shout(ctx.log, value := ctx.get(Secret, key).data["k"].decode())
    raise ValueError(value)


async def service(manager):
    secret = await manager.client.get(Secret, ck.Key(os.environ["NAMESPACE"], "service"))
    shout(structlog.get_logger(), secret.data["k"].decode())
    await asyncio.Event().wait()


def gave_up(key, error):
    print(f"gave up on {key.name}: {error} {error!r}", flush=True)


@asynccontextmanager
async def operator():
    namespace, limits = os.environ["NAMESPACE"], {"max_retries": 0, "on_give_up": gave_up}
    finalizer = ck.Finalizer("masking.example.com/cleanup", cleanup)
    only = ck.ListOptions.single(ck.Key(namespace, "thread"))
    async with ck.Manager(
        ck.Controller(Canary, reconcile, name="canary", finalizer=finalizer, **limits),
        ck.Controller(Secret, in_a_thread, name="thread", options=only, **limits),
        service,
        name="canary",
        namespaces=[namespace],
        http="127.0.0.1:0",
    ) as manager:
        print(f"serving at {manager.http}", flush=True)
        yield manager
