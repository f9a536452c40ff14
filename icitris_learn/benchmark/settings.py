"""The paper's settings, and the means that it reports for them (Tables 5, 8, 9 and 10)."""

from typing import Any, NamedTuple

PAPER_METHODS = "icitris-enco", "icitris-notears", "citris", "ivae", "ivae-ar"
METRICS = "r2_diag", "r2_sep", "shd_instant", "shd_temporal"
MetricValues = tuple[float, float, float, float]


class Setting(NamedTuple):
    """A key of `ENV_IDS` with its options, and `METRICS` for each method that the paper ran."""

    env: str
    options: dict[str, Any]
    published: dict[str, MetricValues]

    def get_options(self, seed: int) -> dict[str, Any]:
        """Return the options, with `seed` as the `world_seed` if the environment has one."""
        return self.options | ({"world_seed": seed} if self.env == "voronoi" else {})


def _label_by_method(*rows: MetricValues | None) -> dict[str, MetricValues]:
    return {method: row for method, row in zip(PAPER_METHODS, rows, strict=True) if row}


def _create_voronoi(variables: int, *rows: MetricValues | None, **options: Any) -> Setting:
    return Setting("voronoi", {"variables": variables, **options}, _label_by_method(*rows))


# fmt: off
SETTINGS = {
    "voronoi-4-random": _create_voronoi(
        4, (0.99, 0.0, 0.0, 0.0), (0.96, 0.01, 0.0, 0.4), (0.86, 0.09, 1.0, 2.6),
        (0.74, 0.2, 1.0, 4.2), (0.84, 0.21, 1.8, 3.0), graph="random",
    ),
    "voronoi-4-chain": _create_voronoi(
        4, (0.99, 0.0, 0.0, 0.2), (0.89, 0.08, 1.4, 1.6), (0.83, 0.12, 2.0, 4.2),
        (0.75, 0.19, 2.8, 6.4), (0.92, 0.17, 3.2, 2.4), graph="chain",
    ),
    "voronoi-4-full": _create_voronoi(
        4, (0.97, 0.0, 0.0, 0.6), (0.94, 0.02, 0.0, 3.2), (0.73, 0.17, 2.8, 5.8),
        (0.6, 0.24, 3.6, 6.8), (0.86, 0.32, 4.6, 3.6), graph="full",
    ),
    "voronoi-6-random": _create_voronoi(
        6, (0.97, 0.0, 0.2, 1.0), (0.95, 0.01, 0.8, 3.4), (0.8, 0.13, 5.0, 11.2),
        (0.7, 0.22, 5.4, 14.6), (0.77, 0.24, 8.2, 9.2), graph="random",
    ),
    "voronoi-6-chain": _create_voronoi(
        6, (0.98, 0.0, 0.0, 0.2), (0.96, 0.02, 0.8, 1.0), (0.8, 0.15, 2.8, 9.8),
        (0.7, 0.23, 3.4, 13.2), (0.84, 0.23, 4.6, 8.2), graph="chain",
    ),
    "voronoi-6-full": _create_voronoi(
        6, (0.93, 0.01, 0.8, 4.2), (0.81, 0.07, 4.75, 7.75), (0.7, 0.14, 11.2, 12.4),
        (0.61, 0.18, 12.0, 17.2), (0.75, 0.24, 12.6, 9.0), graph="full",
    ),
    "voronoi-9-random": _create_voronoi(
        9, (0.96, 0.0, 0.2, 1.2), (0.88, 0.05, 1.4, 2.4), (0.71, 0.17, 14.0, 18.4),
        (0.65, 0.22, 13.6, 24.0), (0.69, 0.22, 17.6, 21.0), graph="random",
    ),
    "voronoi-9-chain": _create_voronoi(
        9, (0.97, 0.0, 0.0, 0.0), (0.93, 0.04, 0.4, 0.2), (0.84, 0.1, 3.0, 13.0),
        (0.71, 0.21, 4.8, 27.6), (0.8, 0.18, 7.8, 16.0), graph="chain",
    ),
    "voronoi-9-full": _create_voronoi(
        9, (0.89, 0.02, 1.2, 9.6), (0.74, 0.09, 14.5, 9.0), (0.68, 0.11, 32.4, 22.4),
        (0.61, 0.15, 32.4, 29.2), (0.7, 0.21, 34.0, 16.4), graph="full",
    ),
    "voronoi-6-noisy-targets": _create_voronoi(
        6, (0.96, 0.0, 0.2, 4.0), None, (0.78, 0.14, 5.0, 10.6),
        (0.69, 0.22, 5.4, 15.0), (0.84, 0.22, 7.4, 8.6), target_noise=0.1,
    ),
    "voronoi-6-no-instant": _create_voronoi(
        6, (0.99, 0.0, 0.0, 0.0), None, (0.99, 0.0, 0.0, 0.0),
        (0.99, 0.0, 0.0, 0.0), (0.79, 0.23, 2.8, 9.0), graph="none",
    ),
    "voronoi-6-no-temporal": _create_voronoi(
        6, (0.55, 0.21, 6.8, 0.0), None, (0.54, 0.21, 6.8, 0.0),
        (0.49, 0.2, 7.0, 0.0), (0.54, 0.28, 7.8, 0.0), temporal_graph="none",
    ),
    "pinball": Setting("pinball", {}, _label_by_method(
        (0.98, 0.04, 0.67, 3.67), (0.98, 0.06, 2.33, 3.67), (0.98, 0.04, 2.67, 4.0),
        (0.55, 0.04, 2.33, 4.33), (0.53, 0.15, 4.33, 6.33),
    )),
    "causal3d": Setting("causal3d", {}, _label_by_method(
        (0.96, 0.05, 1.33, 5.0), (0.95, 0.09, 4.0, 5.0), (0.92, 0.19, 4.67, 10.0),
        (0.82, 0.2, 6.67, 15.33), (0.79, 0.29, 11.0, 12.67),
    )),
}
# fmt: on
