"""The GLM families, by name."""

from upweight.base.errors import validate_choice
from upweight.families.base import Family
from upweight.families.binomial import Binomial
from upweight.families.gaussian import Gaussian
from upweight.families.log_link import Gamma, Poisson, Tweedie
from upweight.families.multinomial import Multinomial

FAMILIES: dict[str, type[Family]] = {
    Gaussian.name: Gaussian,
    Binomial.name: Binomial,
    Multinomial.name: Multinomial,
    Poisson.name: Poisson,
    Gamma.name: Gamma,
    Tweedie.name: Tweedie,
}


def create_family(name: str, **parameters: float) -> Family:
    """Instantiate a registered family.

    Parameters
    ----------
    name
        A key of `FAMILIES`.
    **parameters
        The family's dataclass fields.

    Returns
    -------
    Family

    Raises
    ------
    ParameterError
        If no family has that name.
    """
    validate_choice("family", name, list(FAMILIES))
    return FAMILIES[name](**parameters)
