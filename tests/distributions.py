"""How to make each distribution that NumPyro and Pyro export, with parameters that vary by row.

An entry is the names of its arguments among `parameters`, or else a function of them and of the
engine's module of distributions.
"""

from types import SimpleNamespace

import torch


def parameters(xp, real, trials):
    """Values of every kind for each row, from a real number and a whole number for each."""
    positive = 1.5 + xp.sin(real)
    unit = positive / 3
    vector = xp.stack([real, real + 0.5, real + 1.2], -1)
    weights = 1.5 + xp.sin(vector)
    eye = xp.eye(3, dtype=real.dtype)
    lower = eye + 0.2 * xp.tril(xp.ones_like(eye), -1) * unit[:, None, None]
    return SimpleNamespace(
        real=real,
        positive=positive,
        large=positive + 3,
        unit=unit,
        low=real - 2,
        high=real + 3,
        trials=trials,
        flag=trials > 4,
        vector=vector,
        weights=weights,
        simplex=weights / weights.sum(-1)[:, None],
        eye=eye,
        lower=lower,
        covariance=lower @ lower.mT,
        correlation=eye + 0.3 * (1 - eye) * unit[:, None, None],
        three=3,
    )


def _gamma(d, p):
    return d.Gamma(p.large, p.positive)


def _normal(d, p):
    return d.Normal(p.real, p.positive)


def _steps(d, p):
    return d.Normal(p.vector[:, None], 1.0).expand([len(p.real), 2, 3]).to_event(1)


def _linear_series(d, p):
    noise = d.Normal(0 * p.eye[0], 1.0).to_event(1)
    return d.Normal(p.vector, 1.0).to_event(1), 0.5 * p.eye, _steps(d, p), p.eye, noise


def _scaled_series(d, p):
    first = d.MultivariateNormal(p.vector, p.eye)
    noise = d.MultivariateNormal(0 * p.eye[0], p.eye).expand([2])
    return _gamma(d, p), first, 0.5 * p.eye, noise, p.eye, noise


_SHARED = {
    "AsymmetricLaplace": "real positive large",
    "Bernoulli": "unit",
    "Beta": "positive large",
    "BetaBinomial": "positive large trials",
    "Binomial": "trials unit",
    "Categorical": "simplex",
    "Cauchy": "real positive",
    "Chi2": "large",
    "Dirichlet": "weights",
    "DirichletMultinomial": "weights trials",
    "ExpandedDistribution": lambda d, p: (d.Exponential(p.positive[:, None]), (len(p.real), 2)),
    "Exponential": "positive",
    "FoldedDistribution": lambda d, p: (_normal(d, p),),
    "Gamma": "large positive",
    "GammaPoisson": "large positive",
    "Geometric": "unit",
    "Gumbel": "real large",
    "HalfCauchy": "positive",
    "HalfNormal": "positive",
    "Independent": lambda d, p: (d.Exponential(p.weights), 1),
    "InverseGamma": "large positive",
    "Kumaraswamy": "positive large",
    "LKJ": "three positive",
    "LKJCholesky": "three positive",
    "Laplace": "real positive",
    "LogNormal": "real positive",
    "Logistic": "real positive",
    "LowRankMultivariateNormal": "vector lower weights",
    "MaskedDistribution": lambda d, p: (_normal(d, p), p.flag),
    "MixtureSameFamily": lambda d, p: (d.Categorical(p.simplex), d.Exponential(p.weights)),
    "MultivariateNormal": "vector covariance",
    "MultivariateStudentT": "large vector lower",
    "NegativeBinomial": "large unit",
    "Normal": "real positive",
    "OrderedLogistic": "unit vector",
    "Pareto": "unit large",
    "Poisson": "positive",
    "ProjectedNormal": "vector",
    "RelaxedBernoulli": "positive unit",
    "SineSkewed": lambda d, p: (d.VonMises(p.simplex[:, :2], 1.0).to_event(1), p.simplex[:, :2]),
    "SoftLaplace": "real positive",
    "StudentT": "large real positive",
    "TransformedDistribution": lambda d, p: (
        d.Exponential(p.positive),
        d.transforms.AffineTransform(-p.large, 2.0),
    ),
    "Uniform": "low high",
    "VonMises": "unit large",
    "Weibull": "large positive",
    "Wishart": "large covariance",
}

NUMPYRO = _SHARED | {
    "AsymmetricLaplaceQuantile": "real positive unit",
    "BernoulliLogits": "real",
    "BernoulliProbs": "unit",
    "BetaNegativeBinomial": "large large positive",
    "BetaProportion": "unit large",
    "BinomialLogits": "real trials",
    "BinomialProbs": "unit trials",
    "CAR": lambda d, p: (p.vector, p.unit, p.positive, 1 - p.eye),
    "CategoricalLogits": "vector",
    "CategoricalProbs": "simplex",
    "CirculantNormal": lambda d, p: (p.vector, p.correlation[:, 0]),
    "Dagum": "positive large positive",
    "DiscreteUniform": lambda d, p: (0, p.trials),
    "DoublyTruncatedPowerLaw": "real unit large",
    "EulerMaruyama": lambda d, p: (p.eye[0].cumsum().cumsum(), lambda x, t: (-x, 1), _normal(d, p)),
    "GaussianCopula": lambda d, p: (d.Normal(p.vector), p.correlation),
    "GaussianCopulaBeta": "weights weights correlation",
    "GaussianRandomWalk": "positive three",
    "GaussianStateSpace": "three eye covariance",
    "GeometricLogits": "real",
    "GeometricProbs": "unit",
    "Gompertz": "positive unit",
    "HurdleDistribution": lambda d, p: (d.Poisson(p.large), {"gate": p.unit}),
    "HurdleGamma": "unit large positive",
    "HurdleLogNormal": "unit real positive",
    "HurdleLogits": lambda d, p: (d.Poisson(p.large), p.real),
    "HurdleNegativeBinomial2": "unit large positive",
    "HurdlePoisson": "unit large",
    "HurdleProbs": lambda d, p: (d.Poisson(p.large), p.unit),
    "IntervalCensoredDistribution": lambda d, p: (d.Exponential(p.unit), False, p.flag),
    "InverseWishart": "large covariance",
    "InverseWishartCholesky": "large covariance",
    "LeftCensoredDistribution": lambda d, p: (d.Exponential(p.unit), p.flag),
    "LeftTruncatedDistribution": lambda d, p: (_normal(d, p), p.low),
    "LeftTruncatedGamma": lambda d, p: (_gamma(d, p), p.unit),
    "Levy": "real positive",
    "LogUniform": "unit large",
    "LowerTruncatedPowerLaw": lambda d, p: (-p.large, p.unit),
    "MatrixNormal": "covariance lower lower",
    "Mixture": lambda d, p: (d.Categorical(p.simplex), d.Normal(p.vector)),
    "MixtureGeneral": lambda d, p: (
        d.Categorical(logits=p.vector[:, :2]),
        [_normal(d, p), d.Uniform(p.low, p.high)],
        {"support": d.constraints.real},
    ),
    "Multinomial": "trials simplex",
    "MultinomialLogits": "vector trials",
    "MultinomialProbs": "simplex trials",
    "NegativeBinomial2": "positive large",
    "NegativeBinomialLogits": "large real",
    "NegativeBinomialProbs": "large unit",
    "RelaxedBernoulliLogits": "positive real",
    "RightCensoredDistribution": lambda d, p: (d.Exponential(p.unit), p.flag),
    "RightTruncatedDistribution": lambda d, p: (_normal(d, p), p.high),
    "RightTruncatedGamma": lambda d, p: (_gamma(d, p), p.large),
    # Its normaliser sums a million terms for each row, so the rows share its parameters.
    "SineBivariateVonMises": lambda d, p: (0.1, 0.2, 2.0, 3.0, 0.5),
    "TruncatedCauchy": lambda d, p: (p.real, p.positive, {"low": p.low}),
    "TruncatedDistribution": lambda d, p: (d.Laplace(p.real), {"high": p.high}),
    "TruncatedGamma": lambda d, p: (p.large, p.positive, {"low": p.unit}),
    "TruncatedNormal": lambda d, p: (p.real, p.positive, {"low": p.low, "high": p.high}),
    "TruncatedPolyaGamma": lambda d, p: (p.real.shape,),
    "TwoSidedTruncatedDistribution": lambda d, p: (_normal(d, p), p.low, p.high),
    "TwoSidedTruncatedGamma": lambda d, p: (_gamma(d, p), p.unit, p.large),
    "WishartCholesky": "large covariance",
    "ZeroInflatedDistribution": lambda d, p: (d.Binomial(p.trials, p.unit), {"gate": p.unit}),
    "ZeroInflatedLogits": lambda d, p: (d.Poisson(p.large), p.real),
    "ZeroInflatedNegativeBinomial2": lambda d, p: (p.large, p.positive, {"gate": p.unit}),
    "ZeroInflatedPoisson": "unit large",
    "ZeroInflatedProbs": lambda d, p: (d.Poisson(p.large), p.unit),
    "ZeroSumNormal": lambda d, p: (1.5, (3,)),
}

PYRO = _SHARED | {
    "AffineBeta": "positive large real large",
    "ContinuousBernoulli": "unit",
    "DiscreteHMM": lambda d, p: (
        p.vector,
        p.eye,
        d.Normal(p.vector[:, None], 1.0),
        {"duration": 1},
    ),
    "ExtendedBetaBinomial": "positive large trials",
    "ExtendedBinomial": "trials unit",
    "FisherSnedecor": "large large",
    "GammaGaussianHMM": _scaled_series,
    "GaussianHMM": lambda d, p: (*_linear_series(d, p), {"duration": 2}),
    "IndependentHMM": lambda d, p: (
        d.GaussianHMM(
            d.Normal(p.vector[..., None], 1.0).to_event(1),
            *[p.eye[:1, :1], d.Normal(p.eye[0, :1], 1.0).to_event(1)] * 2,
            duration=2,
        ),
    ),
    "LKJCorrCholesky": "three positive",
    "LogNormalNegativeBinomial": "large real unit",
    "LogisticNormal": "vector weights",
    "MaskedMixture": lambda d, p: (p.flag, _normal(d, p), d.Laplace(p.real, p.positive)),
    "MixtureOfDiagNormals": lambda d, p: (p.lower, p.covariance, p.vector),
    "MixtureOfDiagNormalsSharedCovariance": "lower weights vector",
    "Multinomial": "three simplex",
    "NanMaskedMultivariateNormal": "vector covariance",
    "NanMaskedNormal": "real positive",
    "OneHotCategorical": "simplex",
    "OneHotCategoricalStraightThrough": "simplex",
    "RelaxedBernoulliStraightThrough": "positive unit",
    "RelaxedOneHotCategorical": lambda d, p: (p.eye[0, 0], p.simplex),
    "RelaxedOneHotCategoricalStraightThrough": lambda d, p: (p.eye[0, 0], p.simplex),
    "SineBivariateVonMises": "unit unit large large unit",
    "SkewLogistic": "real positive large",
    "SoftAsymmetricLaplace": "real positive large unit",
    "Stable": lambda d, p: (1.1 + p.unit, p.unit, p.positive, p.real),
    "StableWithLogProb": lambda d, p: (1.1 + p.unit, p.unit, p.positive, p.real),
    "TruncatedPolyaGamma": lambda d, p: (p.eye[0, 0],),
    "VonMises3D": "vector",
    "ZeroInflatedDistribution": lambda d, p: (d.Poisson(p.large), {"gate": p.unit}),
    "ZeroInflatedNegativeBinomial": lambda d, p: (p.large, {"probs": p.unit, "gate": p.unit}),
    "ZeroInflatedPoisson": lambda d, p: (p.large, {"gate": p.unit}),
    # These take no batch, so their parameters are shared by the rows.
    "AVFMultivariateNormal": lambda d, p: (p.eye[0], p.eye, torch.ones(2, 2, 3).to(p.eye)),
    "OMTMultivariateNormal": lambda d, p: (p.eye[0], p.eye),
    "Rejector": lambda d, p: (d.Exponential(p.positive), lambda x: -x, -(1 + 1 / p.positive).log()),
}


def make(table, name, d, p):
    entry = table[name]
    given = [getattr(p, one) for one in entry.split()] if isinstance(entry, str) else entry(d, p)
    *arguments, options = given if isinstance(given[-1], dict) else [*given, {}]
    return getattr(d, name)(*arguments, **options)
