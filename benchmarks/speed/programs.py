"""The programs that are timed, and their simulated rows."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

STORES, WEEK, TEAMS = 8, 120, 100


def sales(store, price, promotion, sold=None):
    level = numpyro.sample("level", dist.Normal(3, 2))
    spread = numpyro.sample("spread", dist.HalfNormal(1))
    with numpyro.plate("stores", STORES):
        effect = numpyro.sample("effect", dist.Normal(level, spread))
    elasticity = numpyro.sample("elasticity", dist.Normal(0, 2))
    lift = numpyro.sample("lift", dist.Normal(0, 1))
    concentration = numpyro.sample("concentration", dist.Gamma(2, 0.1))
    mean = jnp.exp(effect[store] + elasticity * jnp.log(price) + lift * promotion)
    with numpyro.plate("rows", len(store)):
        numpyro.sample("sold", dist.NegativeBinomial2(mean, concentration), obs=sold)


def sales_rows(count, seed):
    random = np.random.default_rng(seed)
    effect = random.normal(3, 0.5, STORES)
    store = np.arange(count) % STORES
    price = random.lognormal(0, 0.2, count)
    promotion = (random.random(count) < 0.2).astype(float)
    mean = np.exp(effect[store] - 1.5 * np.log(price) + 0.4 * promotion)
    sold = random.negative_binomial(8, 8 / (8 + mean))
    return {"store": store, "price": price, "promotion": promotion, "sold": sold}


def league(home, away, won=None):
    advantage = numpyro.sample("advantage", dist.Normal(0, 1))
    spread = numpyro.sample("spread", dist.HalfNormal(1))
    with numpyro.plate("teams", TEAMS):
        skill = numpyro.sample("skill", dist.Normal(0, spread))
    with numpyro.plate("games", len(home)):
        numpyro.sample("won", dist.Bernoulli(logits=advantage + skill[home] - skill[away]), obs=won)


def league_rows(count, seed):
    random = np.random.default_rng(seed)
    skill = random.normal(0, 1, TEAMS)
    home = random.integers(TEAMS, size=count)
    away = (home + random.integers(1, TEAMS, size=count)) % TEAMS
    won = random.logistic(size=count) < 0.3 + skill[home] - skill[away]
    return {"home": home, "away": away, "won": won.astype(float)}


def logistic(x, y=None):
    weights = numpyro.sample("weights", dist.Normal(0, 1).expand([10]).to_event(1))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=y)


def logistic_in_pyro(x, y=None):
    import pyro

    prior = pyro.distributions.Normal(x.new_zeros(10), 1.0).to_event(1)
    weights = pyro.sample("weights", prior)
    with pyro.plate("rows", len(x)):
        pyro.sample("y", pyro.distributions.Bernoulli(logits=x @ weights), obs=y)


def logistic_rows(count, seed):
    random = np.random.default_rng(seed)
    weights = random.normal(0, 0.5, 10)
    x = random.normal(size=(count, 10))
    return {"x": x, "y": (random.logistic(size=count) < x @ weights).astype(float)}


def groups(group, count, y=None):
    level = numpyro.sample("level", dist.Normal(0, 5))
    with numpyro.plate("groups", count):
        effect = numpyro.sample("effect", dist.Normal(level, 1.0))
    with numpyro.plate("rows", len(group)):
        numpyro.sample("y", dist.Normal(effect[group], 1.0), obs=y)


def exposed(x, exposure, y=None):
    level, slope = (numpyro.sample(name, dist.Normal(0, 1)) for name in ("level", "slope"))
    with numpyro.plate("rows", len(x)):
        numpyro.sample("y", dist.Poisson(exposure * jnp.exp(level + slope * x)), obs=y)


def part(rows, start, stop):
    return {name: values[start:stop] for name, values in rows.items()}
