import pytest

from controllerkit.objects import GVK, Key, as_key


@pytest.mark.parametrize("key", [Key("shop", "web"), Key("", "system:node.a")])
def test_key_survives_its_text_form(key):
    assert Key.parse(str(key)) == key


@pytest.mark.parametrize("text", ["", "/web", "shop/", "a/b/c", "Shop/web", "shop/..", "."])
def test_malformed_key_is_refused(text):
    with pytest.raises(ValueError, match="is not a"):
        Key.parse(text)


def test_string_is_a_name_in_the_default_namespace():
    assert as_key("web", "shop") == Key("shop", "web")
    assert as_key(Key("other", "web"), "shop") == Key("other", "web")


@pytest.mark.parametrize(
    "key", ["other/web", "..", ".", "", "a%2Fb", Key("..", "a"), Key("a", "b/c"), Key("a\n", "b")]
)
def test_no_key_can_reach_another_path(key):
    with pytest.raises(ValueError, match="name"):
        as_key(key, "shop")


@pytest.mark.parametrize("key", [None, ("a", "b"), Key("a", None), Key(None, "a")])
def test_key_of_the_wrong_type_is_a_type_error(key):
    with pytest.raises(TypeError):
        as_key(key, "shop")


@pytest.mark.parametrize("text", ["v1/Pod", "apps/v1/Deployment", "a.example.com/v1beta1/Web"])
def test_gvk_survives_its_text_form(text):
    assert str(GVK.parse(text)) == text


@pytest.mark.parametrize("text", ["Pod", "/v1/Pod", "v1/", "a/b/c/D", "../v1/Pod", "v1/Pod\n"])
def test_malformed_gvk_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="apps/v1/Deployment"):
        GVK.parse(text)
