"""The GPU's launch path and the tuner, through a stand-in driver."""

import json

import pytest

from tests.kernels.offline import scenarios


@pytest.mark.parametrize(
    "lengths",
    [[1, 2, 16, 17, 64, 65, 511, 512], pytest.param(range(1, 513), marks=pytest.mark.exhaustive)],
    ids=["some", "all"],
)
def test_lengths_share_a_handful_of_variants(compiler, lengths):
    variants = compiler(scenarios.variants_over_lengths, lengths)
    assert max(variants.values()) <= 2


def test_a_repeated_launch_is_the_same_launch_unless_the_alignment_changed(compiler):
    first, again, misaligned = compiler(scenarios.repeated_launches)
    assert first == again
    assert misaligned[0] != first[0]


def test_tuning_happens_once_and_is_kept(compiler):
    assert compiler(scenarios.tuning_story) == {
        "small": (0, 8),
        "large": (2, 4),
        "new length": (0, 4),
        "new process": (0, 4),
        "restored": (0, 8),
        "damaged cache": (2, 4),
    }


def test_every_tuned_kernel_names_its_outputs(compiler):
    outputs = compiler(scenarios.tuned_kernels)
    assert "attention_forward_kernel" in outputs and all(outputs.values()), outputs


def test_the_first_releases_choices_still_apply(compiler, pytestconfig):
    """But for the epilogue's, which is named after its code so that new code gets a new trial."""
    saved = json.loads((pytestconfig.rootpath / "tests/released/tuning.json").read_text())
    assert len(compiler(scenarios.variants_timed_after_restoring, {})) >= len(saved) - 1
    assert not [name for name in compiler(scenarios.variants_timed_after_restoring, saved) if "epilogue" not in name]


def test_gelu_moves_into_its_matmuls_only_if_that_is_right_and_faster(compiler):
    assert compiler(scenarios.ways_of_gelu) == {
        "faster": (True, True),
        "level": (False, True),
        "wrong": (False, False),
        "small": (False, False),
        "not Hopper": (False, False),
        "under a dispatch mode": (False, False),
    }


def test_a_repeated_launch_takes_its_own_descriptors(compiler):
    variants, shapes = zip(*compiler(scenarios.launches_with_descriptors), strict=True)
    assert len(set(variants)) == 1
    assert shapes == ((128, 64), (100, 64), (300, 64))


def test_tuning_never_repeats_a_write_in_place(compiler):
    assert compiler(scenarios.buffers_written_while_tuning) == [False, False, True]


def test_the_ledger_counts_what_it_is_shown(compiler):
    assert compiler(scenarios.counts_of_planted_costs) == (2, 12_000, 8_004)
