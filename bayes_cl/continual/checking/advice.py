"""When a check's figures call for a warning, and what it says."""

from bayes_cl.errors import Doubt
from bayes_cl.schemes import ADF, VCL, Laplace, Scheme, traits_of
from bayes_cl.schemes.base import Check

# Set on half of the gallery's models, by benchmarks/warnings_gallery.py.
MOST_SHIFT = 0.75
LEAST_SD_RATIO = 0.65
MOST_INHERITED = 1.75  # this estimate is the noisiest of the three

_REFIT = "bcl.Learner(model)"


def advise(check: Check, scheme: Scheme, structure: str) -> tuple[Doubt, ...]:
    """No warning, or one that names every fault, and the next thing to try."""
    sites = check.sites
    faults = []
    if not LEAST_SD_RATIO <= check.sd_ratio <= 1 / LEAST_SD_RATIO:
        fault = "too narrow" if check.sd_ratio < 1 else "too wide"
        faults.append(
            f"{sites['sd_ratio']!r} is {fault}, with about {check.sd_ratio:.2g} of its true sd"
        )
    if check.shift > MOST_SHIFT:
        faults.append(f"{sites['shift']!r} is shifted by about {check.shift:.1f} sd")
    remedy = _wider_family(scheme, structure) if faults else _REFIT
    if check.inherited > MOST_INHERITED:
        faults.append(
            f"{sites['inherited']!r} has an inherited error of about {check.inherited:.1f} sd, "
            "since the posterior has moved from where the earlier tasks were approximated"
        )
    if not faults:
        return ()
    sizes = {
        "shift": check.shift / MOST_SHIFT,
        "sd_ratio": LEAST_SD_RATIO / min(check.sd_ratio, 1 / check.sd_ratio),
        "inherited": check.inherited / MOST_INHERITED,
    }
    worst = max(sizes, key=sizes.__getitem__)
    text = f"the posterior is probably wrong: {'; '.join(faults)}. Try {remedy}"
    return (Doubt(text, "wrong posterior", sites[worst], sizes[worst]),)


def _wider_family(scheme: Scheme, structure: str) -> str:
    if structure == "sparse" and traits_of(scheme).keeps_rows:
        return "bcl.NUTS() on some of the groups, to see how much that matters"
    if structure in ("full", "sparse"):
        return _REFIT
    name = type(scheme).__name__ if type(scheme) in (VCL, Laplace, ADF) else "VCL"
    return f'bcl.Learner(model, bcl.{name}(covariance="full"))'
