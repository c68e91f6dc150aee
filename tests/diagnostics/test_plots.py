import numpy as np
import pytest
from matplotlib import pyplot, rcParams
from planted import two_tasks

import bayes_cl as bcl
from bayes_cl.diagnostics.display import style
from bayes_cl.schemes import BUILT_IN


@pytest.fixture(scope="module")
def result():
    return bcl.pruning(*two_tasks(), draws=2)


def test_each_scheme_has_its_own_colour_under_any_label():
    assert len({style.colour(name) for name in BUILT_IN}) == len(BUILT_IN)
    for name, scheme in BUILT_IN.items():
        assert (
            style.colour(name)
            == style.colour(scheme.__name__)
            == style.colour(f"{name}:lr=0.1+random:40")
        )
    first, second = style.looks(["vcl", "vcl:lr=1"]).values()
    assert first["color"] == second["color"] and first["marker"] != second["marker"]


def test_tiles_show_the_weights_of_active_units_first(result):
    means, sds = (
        axis.images[0].get_array() for axis in bcl.plots.incoming(result, units=3).axes[:2]
    )
    np.testing.assert_allclose(means.compressed().reshape(2, 6), [[10, 0, 0, 10, 0, 0], [0] * 6])
    np.testing.assert_allclose(
        sds.compressed().reshape(2, 6), [[0.01] * 4 + [1] * 2] * 2, rtol=1e-5
    )


def test_densities_peak_at_the_outgoing_means(result):
    lines = bcl.plots.outgoing(result, units=2).axes[0].lines
    assert sorted(line.get_xdata()[line.get_ydata().argmax()] for line in lines) == pytest.approx(
        [-10, 0, 0, 10], abs=0.01
    )


def test_the_map_marks_who_uses_each_unit(result):
    axis = bcl.plots.unit_map(result).axes[0]
    assert [label.get_text() for label in axis.get_xticklabels()[:2]] == ["1", "4"]
    assert axis.collections[-1].get_offsets().tolist() == [[0, 0], [0, 1], [1, 1]]


def test_plots_leave_pyplot_alone_and_show_in_a_notebook(result):
    before = pyplot.get_fignums(), dict.copy(rcParams)
    assert bcl.plots.transfer(result)._repr_png_().startswith(b"\x89PNG")
    assert (pyplot.get_fignums(), dict.copy(rcParams)) == before


def test_mistakes_are_named(result):
    with pytest.raises(bcl.InputError, match="held-out rows"):
        bcl.plots.ablation(bcl.pruning(result.learner))
    with pytest.raises(bcl.InputError, match="product is 4"):
        bcl.plots.incoming(result, shape=(3, 3))
    with pytest.raises(bcl.InputError, match="Results of compare"):
        bcl.plots.ranking(result)
