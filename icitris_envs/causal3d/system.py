"""Causal3DIdent's variables, factor columns and graphs."""

import numpy as np

from icitris_envs.causal import CausalSystem, Factor, build_graph, freeze_graph

POS, ROT, ROT_SPOT, HUE_OBJECT, HUE_SPOT, HUE_BACK, SHAPE = range(7)
SHAPE_COUNT = 7
POSITION_LIMIT = 2.0

CAUSAL3D_SYSTEM = CausalSystem(
    variable_names=("pos", "rot", "rot-spot", "hue-object", "hue-spot", "hue-back", "obj-shape"),
    factors=(
        *(Factor(f"pos-{axis}", POS, bound=POSITION_LIMIT) for axis in "xyz"),
        Factor("rot-alpha", ROT, "angle"),
        Factor("rot-beta", ROT, "angle"),
        Factor("rot-spot", ROT_SPOT, "angle"),
        Factor("hue-object", HUE_OBJECT, "angle"),
        Factor("hue-spot", HUE_SPOT, "angle"),
        Factor("hue-back", HUE_BACK, "angle"),
        Factor("obj-shape", SHAPE, "categorical", bound=SHAPE_COUNT),
    ),
    instant_graph=build_graph(
        7,
        (HUE_BACK, HUE_SPOT),
        *((cause, HUE_OBJECT) for cause in (HUE_BACK, HUE_SPOT, SHAPE)),
        *((cause, ROT) for cause in (HUE_BACK, HUE_OBJECT)),
        (ROT, POS),
        (POS, ROT_SPOT),
    ),
    temporal_graph=freeze_graph(np.eye(7)),
)
