"""BISCUIT's action modes (Lippe et al., 2023), in which a position selects the targets."""

import numpy as np
from numpy.typing import NDArray

from icitris_envs.policies import get_target_groups
from icitris_envs.voronoi.render import BOARD_SIZE

POSITION_LIMIT = 24  # an action of ±1 is this many pixels from the board's center
ARM_RADIUS = 2
_ARM_ANGLES = np.arange(16) * np.pi / 8
_ARM_OFFSETS = ARM_RADIUS * np.vstack([[0, 0], np.c_[np.cos(_ARM_ANGLES), np.sin(_ARM_ANGLES)]])


def get_touched_cells(
    actions: np.ndarray, sites: np.ndarray, frame_size: tuple[int, int]
) -> NDArray[np.bool_]:
    """Return (N, K): the cells that an arm at each of the (N, 2) `actions` touches."""
    points = BOARD_SIZE / 2 + POSITION_LIMIT * actions[:, None] + _ARM_OFFSETS
    aspect = np.array(frame_size[::-1])  # cells are drawn by distances in the frame
    cells = _find_nearest_sites(points * aspect, sites * aspect)
    is_touched = (cells[..., None] == np.arange(len(sites))).any(1)
    return is_touched & _is_on_board(actions, ARM_RADIUS)


def get_selected_groups(
    actions: np.ndarray, group_sites: np.ndarray, variable_count: int
) -> NDArray[np.bool_]:
    """Return (N, K): the group of variables whose site is nearest to each of the `actions`."""
    groups = _find_nearest_sites(BOARD_SIZE / 2 + POSITION_LIMIT * actions, group_sites)
    return get_target_groups(variable_count)[groups] & _is_on_board(actions, 0)


def _find_nearest_sites(points: np.ndarray, sites: np.ndarray) -> NDArray[np.int64]:
    return (np.square(sites).sum(1) - 2 * points @ sites.T).argmin(-1)


def _is_on_board(actions: np.ndarray, margin: float) -> NDArray[np.bool_]:
    return POSITION_LIMIT * np.abs(actions).max(1, keepdims=True) <= BOARD_SIZE / 2 + margin
