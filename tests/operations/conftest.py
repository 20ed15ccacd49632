import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families


class Visitor:
    """Calls a manager's HTTP server."""

    def __init__(self, session):
        self._session = session

    async def get(self, manager, path, **options):
        async with self._session.get(f"http://{manager.http}{path}", **options) as reply:
            return reply.status, await reply.text()

    async def scrape(self, manager):
        """Each sample's value, by `(name, *label values)` with the labels sorted by name."""
        status, text = await self.get(manager, "/metrics")
        assert status == 200
        samples = [
            ((sample.name, *(value for _, value in sorted(sample.labels.items()))), sample.value)
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        ]
        assert len(dict(samples)) == len(samples), "a series appears twice"
        return dict(samples)


@pytest.fixture
async def visitor():
    async with aiohttp.ClientSession() as session:
        yield Visitor(session)
