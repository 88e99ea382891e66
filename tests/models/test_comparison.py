"""A comparison as a table, a figure and a page."""

import collections

import pytest

import checks

NAME = "<script>$a$"


@pytest.fixture
def found(torch, mlp):
    def model(activation):
        layers = {f"same{i}": torch.nn.Tanh() for i in range(30)} | {NAME: activation()}
        return torch.nn.Sequential(collections.OrderedDict(layers))

    return checks.compare(model(torch.nn.SiLU), model(torch.nn.GELU), mlp.x)


def test_the_table_shows_the_wrong_layer_among_many(found):
    lines = str(found).splitlines()
    assert not found and lines[-1] == f"BUG in {NAME}, in the forward pass"
    assert any(line.startswith(NAME) and "fail" in line for line in lines) and "... and 8 more in .layers" in lines


def test_the_page_and_the_notebook_keep_names_as_text(found, tmp_path):
    found.save(tmp_path / "new" / "layers.html")
    page = (tmp_path / "new" / "layers.html").read_text(encoding="utf-8")
    for html in (page, found._repr_html_()):
        assert "<script>" not in html and "&lt;script&gt;$a$" in html and html.count("<circle") == 32
    assert page.count("<tr") == 33
    with pytest.raises(ValueError, match=r"should end with \.html"):
        found.save(tmp_path / "layers.json")


def test_the_figure(found):
    figure = found.plot()
    assert sum(len(points.get_offsets()) for points in figure.axes[0].collections) == 32
    assert figure._repr_png_().startswith(b"\x89PNG")
