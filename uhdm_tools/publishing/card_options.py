"""The dataset card's options, which a dataset remembers between reports and exports."""

import dataclasses
from pathlib import Path

from uhdm_tools.dataset.directory import Dataset
from uhdm_tools.dataset.publications import PublicationKind, read_card_options, record_publication
from uhdm_tools.publishing.settings import CardSettings


def apply_stored_card_options[Settings: CardSettings](dataset: Dataset, settings: Settings) -> Settings:
    """Return `settings` with the stored value of each card option that it does not set."""
    stored = read_card_options(dataset)
    return dataclasses.replace(
        settings,
        name=stored.get("name") if settings.name is None else settings.name,
        license=stored.get("license") if settings.license is None else settings.license,
        credits=settings.credits or (dataset.path(stored["credits"]) if "credits" in stored else None),
    )


def store_card_options(dataset: Dataset, settings: CardSettings, kind: PublicationKind, output_path: Path) -> None:
    """Remember the result of `apply_stored_card_options`, and the directory that it is about to be written to."""
    credits = dataset.to_manifest_path(settings.credits) if settings.credits else None
    options = {"name": settings.name, "license": settings.license, "credits": credits}
    record_publication(dataset, kind, output_path, {name: value for name, value in options.items() if value})
