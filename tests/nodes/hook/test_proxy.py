import copy

import pytest

from devtools.comfyui import import_package_module


class Model:
    def __init__(self):
        self.noise, self.model, self.call, self.args = range(4)

    def __call__(self, x, **options):
        return x, self.noise, options


@pytest.fixture
def model_and_proxy():
    def call(model, /, *args, **kwargs):
        return "intercepted", *model(*args, **kwargs)

    model = Model()
    return model, import_package_module("nodes.hook").ModelProxy(call, model)


def test_proxy_intercepts_calls(model_and_proxy):
    _, proxy = model_and_proxy
    assert proxy(7, model=8) == proxy.__call__(7, model=8) == ("intercepted", 7, 0, {"model": 8})


def test_proxy_forwards_attribute_access(model_and_proxy):
    model, proxy = model_and_proxy
    proxy.added = 4
    del proxy.noise
    assert vars(model) == {"model": 1, "call": 2, "args": 3, "added": 4}
    assert vars(proxy) is vars(model)
    assert (proxy.model, proxy.call, proxy.args, hasattr(proxy, "noise")) == (1, 2, 3, False)
    assert isinstance(proxy, Model)


def test_proxy_copy_has_separate_attributes_and_intercepts_calls(model_and_proxy):
    _, proxy = model_and_proxy
    clone = copy.copy(proxy)
    clone.noise = 5
    assert (proxy(7), clone(7)) == (("intercepted", 7, 0, {}), ("intercepted", 7, 5, {}))
