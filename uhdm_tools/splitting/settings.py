"""Settings of `uhdm split`."""

from dataclasses import dataclass

from uhdm_tools.core.settings import DatasetSettings, option


@dataclass(frozen=True, kw_only=True)
class SplitSettings(DatasetSettings):
    """The requested split sizes, the random seed, and the devices to hold out. They are stored until `fresh`."""

    train: int | None = option(None, "Exact number of training pairs. Default: all remaining pairs.", minimum=0)
    test: int | None = option(
        None, "Exact number of test pairs. Default: 10%, or the remainder if --train is set.", minimum=0
    )
    val: int | None = option(None, "Exact number of validation pairs. Default: add none.", minimum=0)
    seed: int | None = option(None, "Random seed of the assignment. Default: 0.", minimum=0)
    hold_out_camera: tuple[str, ...] = option((), "Test only on this camera, and never train on it.")
    hold_out_screen: tuple[str, ...] = option((), "Test only on this screen, and never train on it.")
    random: bool = option(False, "Split pair by pair, as the UHDM paper does. A source can then leak between splits.")
    reset_counts: bool = option(False, "Forget the stored --train, --val and --test counts.")
    unfreeze: bool = option(False, "Let new pairs join a test split that has been exported or scored.")
    fresh: bool = option(
        False, "Discard the split and its stored options, and reassign every pair. Retrain models that used it."
    )
