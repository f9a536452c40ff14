"""Which candidates of the target inference are variables of their own."""

import pytest
import torch

from icitris_learn.target_inference.components import Components
from icitris_learn.target_inference.gates import _Candidate, _merge_redundant_candidates


@pytest.mark.parametrize(
    ("is_product", "expected"), [(True, [[0, 2], [1]]), (False, [[0], [1], [2]])]
)
def test_a_gate_that_joins_two_others_is_merged_only_if_they_determine_its_value(
    is_product, expected
):
    values, regions = torch.randn(4000, 3), torch.randint(10, (4000,))
    if is_product:
        values[:, 2] = values[:, 0] * values[:, 1]
    gates = torch.stack([regions < 2, regions == 2, regions < 3], 1).float()
    candidates = [_Candidate([i], gates[:, i], gain) for i, gain in enumerate([0.1, 0.09, 0.02])]
    merged = _merge_redundant_candidates(
        candidates, Components(values, values, values, gates, values)
    )
    assert [candidate.members for candidate in merged] == expected
