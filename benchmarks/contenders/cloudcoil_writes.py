"""A cloudcoil controller that sets a status by returning the changed object."""

from cloudcoil.application import Application
from cloudcoil.crd import custom_resource
from cloudcoil.pydantic import BaseModel
from cloudcoil.resources import Resource

from benchmarks.contenders import probe


class Size(BaseModel):
    size: int = 0


@custom_resource(api_version="benchmarks.example.com/v1", plural="widgets")
class Widget(Resource):
    spec: Size
    status: Size | None = None


app = Application("benchmark")
widgets = app.controller(Widget, namespace=probe.settings()["namespace"], workers=4, events=False)


@widgets.reconcile()
async def reconcile(widget: Widget) -> Widget:
    widget.status = Size(size=widget.spec.size)
    return widget


if __name__ == "__main__":
    app.main(["run"])
