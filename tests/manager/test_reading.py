"""Each read gives the server's answer within the manager's scope, or raises."""

import asyncio
import contextlib
import random

import pytest

import controllerkit as ck
from controllerkit.kinds.core.v1 import ConfigMap, Namespace, Secret
from controllerkit.testing import rehearse, settle
from tests.manager.test_namespaces import OURS, tenants  # noqa: F401
from tests.support import eventually
from tests.support.operators import config_map

EVERYWHERE = ck.ListOptions(ck.ALL_NAMESPACES)
LABELS = ["app", "app=web", "app in (web,db)", "app!=db", "!app", "tier=1", "app=web,tier>0"]
FIELDS = ["type=a", "type!=b", "metadata.name!=s0", "type=a,metadata.name=s1"]


def secret(namespace, name, labels=None, type="Opaque"):
    return Secret(metadata=ck.ObjectMeta(name=name, namespace=namespace, labels=labels), type=type)


def keys(objects):
    return [ck.Key.of(obj) for obj in objects]


@pytest.fixture
def within(tenants, running):  # noqa: F811
    """`async with within(namespace) as ctx`: inside the reconcile of an object there."""

    @contextlib.asynccontextmanager
    async def enter(namespace, *, options=OURS, **settings):
        contexts, done = asyncio.Queue(), asyncio.Event()
        await tenants.put(namespace, tenants.label)

        async def reconcile(key, ctx):
            if key == (namespace, tenants.label):
                contexts.put_nowait(ctx)
                await done.wait()

        async with running(ck.Controller(ConfigMap, reconcile, options=options), **settings):
            try:
                yield await contexts.get()
            finally:
                done.set()

    return enter


def random_options(rng, namespaces):
    chosen = {"namespace": rng.choice(namespaces)}
    if rng.random() < 0.6:
        chosen["labels"] = rng.choice(LABELS)
    if rng.random() < 0.3:
        chosen["fields"] = rng.choice(FIELDS)
    return ck.ListOptions(**chosen)


async def test_each_read_equals_the_servers_answer_within_the_scope_or_raises(
    tenants,  # noqa: F811
    kube_client,
    within,
):
    rng = random.Random(28)
    spaces = [await tenants.add(name, labelled=name != "c") for name in "abc"]
    for namespace in spaces:
        for n in range(6):
            labels = {"app": rng.choice(["web", "db", "", None]), "tier": rng.choice(["0", "1"])}
            labels = {key: value for key, value in labels.items() if value is not None}
            await kube_client.create(secret(namespace, f"s{n}", labels, rng.choice("abc")))
    scopes = [(None, None), (tenants.selector, spaces[:2]), (spaces[:1],) * 2, (spaces[::2],) * 2]
    answered, refused = 0, 0
    for round_ in range(24):
        given, scope = scopes[round_ % len(scopes)]
        held = random_options(rng, [ck.ALL_NAMESPACES] * 3 + spaces[:2]) if round_ > 3 else None
        shape = rng.choice([{}, {}, {"metadata_only": True}, {"transform": without_type}])
        cache = ck.CacheOptions(Secret, options=held, indexes={"name": name_of}, **shape)
        async with within(spaces[0], namespaces=given, caches=[cache]) as ctx:
            for _ in range(12):
                options = random_options(rng, [ck.ALL_NAMESPACES] * 2 + spaces)
                if held and rng.random() < 0.6:
                    options = options.merge(held.replace(namespace=ck.ALL_NAMESPACES))
                expected = [
                    key
                    for key in sorted(keys(await kube_client.list(Secret, options)))
                    if scope is None or options.namespace or key.namespace in scope
                ]
                key = ck.Key(rng.choice(spaces), f"s{rng.randrange(7)}")
                named = held and held.namespace
                may_list = scope is None or options.namespace in (None, named, *scope)
                may_get = scope is None or key.namespace in (named, *scope)
                got = [] if key.name == "s6" else [key]
                plain = held is None and not shape
                reads = [
                    (ctx.list(Secret, options), expected, may_list, plain),
                    (ctx.list(Secret, options, live=True), expected, may_list, True),
                    (ctx.manager.list(Secret, options), expected, may_list, plain),
                    (
                        ctx.list(Secret, options, ("name", key.name)),
                        [each for each in expected if each.name == key.name],
                        may_list,
                        plain,
                    ),
                    (ctx.get(Secret, key), got, may_get, True),
                    (ctx.get(Secret, key, live=True), got, may_get, True),
                    (ctx.manager.get(Secret, key), got, may_get, True),
                ]
                for n, (read, right, allowed, must_answer) in enumerate(reads):
                    case = (n, given, held, shape, options, key)
                    (found,) = await asyncio.gather(read, return_exceptions=True)
                    if isinstance(found, ck.PermanentError):
                        assert not (allowed and must_answer), case
                        refused += 1
                    else:
                        found = found if isinstance(found, list) else filter(None, [found])
                        assert (allowed, keys(found)) == (True, right), case
                        answered += bool(right) and not must_answer
    assert answered > 50
    assert refused > 50


def without_type(obj):
    return Secret(metadata=obj.metadata)


def name_of(obj):
    return obj.metadata.name


@pytest.mark.parametrize("by_selector", [False, True])
async def test_a_list_in_a_tenants_reconcile_says_where(tenants, within, by_selector):  # noqa: F811
    a, b = await tenants.add("a"), await tenants.add("b")
    for namespace in (a, b):
        await tenants.client.create(secret(namespace, "password", {"app": "shop"}))
    async with within(a, namespaces=tenants.selector if by_selector else [a, b]) as ctx:
        for silent in (None, ck.ListOptions(labels="app=shop"), ck.ListOptions(None)):
            for read in (ctx.keys, ctx.list, lambda *args: ctx.list(*args, live=True)):
                with pytest.raises(ck.PermanentError, match=r"must say where.*ALL_NAMESPACES"):
                    await read(Secret, silent)
        assert await ctx.keys(Secret, ck.ListOptions(a)) == [(a, "password")]
        assert await ctx.keys(Secret, EVERYWHERE) == [(a, "password"), (b, "password")]
        assert len(await ctx.list(Namespace, tenants.selector)) == 2
        assert len(await ctx.manager.list(Secret)) == 2
        for unset in (None, ""):
            with pytest.raises(ck.PermanentError, match="given an empty namespace"):
                await ctx.manager.list(Secret, ck.ListOptions(unset))


async def test_a_manager_of_one_namespace_need_not_say_where_until_it_has_more(tenants, within):  # noqa: F811
    a, b = await tenants.add("a"), await tenants.add("b")
    async with within(a, namespaces=[a]) as ctx:
        assert await ctx.list(Secret) == []
        await ctx.manager.set_namespaces([a, b])
        with pytest.raises(ck.PermanentError, match="must say where"):
            await ctx.list(Secret)


async def test_a_list_must_say_where_in_a_thread_and_in_a_rehearsal():
    def reconcile(key, ctx):
        with pytest.raises(ck.PermanentError, match="must say where"):
            ctx.list(Secret)
        found.extend(ctx.keys(Secret, ck.ListOptions(key.namespace)))

    found, ours = [], config_map("a", namespace="shop")
    given = [secret("shop", "x"), secret("blog", "x")]
    await rehearse(ck.Controller(ConfigMap, reconcile), ours, given=given)
    assert found == [("shop", "x")]


async def test_a_list_names_the_cache_that_is_too_narrow_for_it(tenants, within, proxy):  # noqa: F811
    a = await tenants.add("a")
    await tenants.client.create(secret(a, "in-use"))
    await tenants.client.create(secret(a, "ours", {"app": "shop"}))
    narrowed = ck.CacheOptions(Secret, options=ck.ListOptions(labels="app"))
    async with within(a, namespaces=[a], caches=[narrowed]) as ctx:
        with pytest.raises(ck.PermanentError, match=r'v1/Secret .*narrowed to the labels "app"'):
            await ctx.list(Secret)
        with pytest.raises(ck.PermanentError, match=r'the labels "test".*name the kind in `reads`'):
            await ctx.list(ConfigMap)
        sent = len(proxy.requests)
        assert await ctx.keys(Secret, ck.ListOptions(labels="app=shop")) == [(a, "ours")]
        assert len(proxy.requests) == sent


async def test_the_operators_own_namespace_and_those_in_options_are_within_reach(
    tenants,  # noqa: F811
    within,
    kube_namespace,
):
    a, named = await tenants.add("a"), await tenants.add("named")
    for namespace in (a, named, kube_namespace):
        await tenants.client.create(secret(namespace, "x"))
    async with within(named, options=ck.ListOptions(named), namespaces=[a]) as ctx:
        for live in (False, True):
            assert keys(await ctx.list(Secret, EVERYWHERE, live=live)) == [(a, "x")]
            for namespace in (named, kube_namespace):
                found = await ctx.list(Secret, ck.ListOptions(namespace), live=live)
                assert found == [await ctx.get(Secret, ck.Key(namespace, "x"), live=live)]


async def test_a_refused_run_is_repeated_when_the_namespace_enters_the_scope(tenants, running):  # noqa: F811
    await tenants.add("a", "x")
    later, outcomes = await tenants.add("later", labelled=False), []

    async def reconcile(key, ctx):
        try:
            outcomes.append(await ctx.get(Secret, ck.Key(later, "absent"), live=True))
        except ck.PermanentError as error:
            outcomes.append(str(error))
            raise

    controller = ck.Controller(ConfigMap, reconcile, options=OURS)
    async with running(controller, namespaces=tenants.selector):
        await eventually(lambda: outcomes)
        assert f'"{later}" is outside the manager\'s `namespaces`' in outcomes[0]
        await tenants.relabel(later, "yes")
        await eventually(lambda: outcomes[-1] is None)


@pytest.mark.parametrize("write", ["apply", "create_if_missing"])
async def test_a_tenants_key_writes_only_within_the_scope(tenants, within, write):  # noqa: F811
    a, b = await tenants.add("a"), await tenants.add("b")
    other = await tenants.add("other", labelled=False)
    async with within(a, namespaces=tenants.selector) as ctx:
        await getattr(ctx, write)(secret(b, "x"))
        with pytest.raises(ck.PermanentError, match=r"cannot write .* is outside the manager's"):
            await getattr(ctx, write)(secret(other, "x"))
        assert await ctx.client.get(Secret, ck.Key(other, "x")) is None


async def test_a_key_that_was_merely_named_opens_no_namespace(tenants, running):  # noqa: F811
    a, other = await tenants.add("a"), await tenants.add("other")
    await tenants.client.create(secret(other, "password"))
    outcomes = []

    async def reconcile(key, ctx):
        outcomes.extend(await asyncio.gather(ctx.get(Secret, "password"), return_exceptions=True))

    controller = ck.Controller(ConfigMap, reconcile, options=OURS)
    async with running(controller, namespaces=[a]) as manager:
        controller.enqueue(ck.Key(other, "x"))
        await settle(manager)
    assert [isinstance(each, ck.PermanentError) for each in outcomes] == [True]


async def test_the_managers_list_says_where_in_a_tenants_reconcile(kube_client, running):
    async def reconcile(key, ctx):
        assert await ctx.manager.list(Secret, ck.ListOptions(key.namespace)) == []
        await ctx.manager.list(Secret, ck.ListOptions(labels="app=shop"))

    await kube_client.create(config_map("a", labels={"test": ""}))
    controller = ck.Controller(ConfigMap, reconcile, options=ck.ListOptions(labels="test"))
    async with running(controller, namespaces=[kube_client.namespace, "kube-public"]) as manager:
        with pytest.raises(ck.PermanentError, match="must say where"):
            await settle(manager)


@pytest.mark.parametrize("unset", [None, ""])
def test_a_controller_and_a_fleet_take_no_blank_namespace_for_all(unset):
    with pytest.raises(ValueError, match=r"name or ck\.ALL_NAMESPACES"):
        ck.Controller(Secret, name_of, options=ck.ListOptions(unset))
    with pytest.raises(ValueError, match=r"name or ck\.ALL_NAMESPACES"):
        ck.Fleet(secrets=ck.ListOptions(unset, labels="cluster"))
