import copy
import random
from decimal import Decimal
from fractions import Fraction

import pytest

from controllerkit.kinds.core.v1 import PodTemplate
from controllerkit.objects import Quantity, decoder, encode

UNITS = {
    suffix: Fraction(1000) ** (power - 3) for power, suffix in enumerate([*"num", "", *"kMGT"])
}
UNITS |= {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "e3": 1000, "E-2": Fraction(1, 100)}


def random_amount(rng):
    digits = rng.choice(["{}", "{}.{}", "+{}.", ".{}", "0{}.{}0"])
    digits = digits.format(rng.randrange(2000), rng.randrange(1000))
    suffix = rng.choice(list(UNITS))
    nanos = Fraction(Decimal(digits)) * UNITS[suffix] * 10**9
    return digits + suffix, Fraction(-(-nanos // 1), 10**9)


def test_spellings_of_one_amount_are_equal_and_hash_alike():
    assert len({Quantity(each) for each in ("0.5", "500m", 0.5, "5e-1", "500000u")}) == 1
    assert Quantity("1Ki") == 1024
    assert Quantity(0.1) == "100m"
    assert Quantity("1G") < "1Gi"
    assert Quantity(1) != "not a quantity"
    assert str(copy.deepcopy(Quantity("0.50"))) == "0.50"


def test_arithmetic_and_order_agree_with_exact_fractions():
    rng = random.Random(1)
    for _ in range(500):
        (left, a), (right, b) = random_amount(rng), random_amount(rng)
        x, y = Quantity(left), Quantity(right)
        assert Fraction(x.value) == a, left
        assert (x < y, x == y, x >= y) == (a < b, a == b, a >= b)
        for result, exact in ((x + y, a + b), (x - y, a - b), (3 * x, 3 * a), (-x, -a)):
            assert Fraction(Quantity(str(result)).value) == exact, (left, right)


def test_results_are_spelt_as_people_would():
    assert str(sum([Quantity("512Mi"), Quantity("1536Mi")])) == "2Gi"
    assert str(Quantity("250m") * 6) == "1500m"
    assert (int(Quantity("1500m")), float(Quantity("1500m"))) == (2, 1.5)


def test_extreme_amounts_stay_cheap():
    assert Quantity("1e999999999") + 1 > Quantity("9Ei") == 2**63 - 1
    assert Quantity("1e-999999999") == "1n"


@pytest.mark.parametrize("text", ["", "m", "1K", "1 Gi", "1GB", "1,5", "\u0661", "nan", "1e"])
def test_malformed_quantity_is_refused_with_examples(text):
    with pytest.raises(ValueError, match="500m"):
        Quantity(text)


async def test_quantity_equals_the_servers_canonical_form(kube_client):
    rng = random.Random(2)
    amounts = [random_amount(rng)[0] for _ in range(200)]
    # The server rounds resources to thousandths, but keeps a volume's size limit exact.
    volumes = [{"name": f"v{n}", "emptyDir": {"sizeLimit": text}} for n, text in enumerate(amounts)]
    pod = {"spec": {"containers": [{"name": "a", "image": "a"}], "volumes": volumes}}
    template = decoder(PodTemplate)(encode({"metadata": {"name": "a"}, "template": pod}))
    stored = await kube_client.create(template, dry_run=True)
    limits = [volume.empty_dir.size_limit for volume in stored.template.spec.volumes]
    assert limits == [Quantity(text) for text in amounts]
    assert [str(each) for each in limits] != amounts
