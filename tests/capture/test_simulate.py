from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import get_args

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from uhdm_tools.capture.simulate.optics import (
    BAYER_SITES,
    LATERAL_CHROMATIC_ABERRATION,
    STRIPE_HEIGHT,
    STRIPE_WIDTH,
    NodeGrid,
    sample_panel,
)
from uhdm_tools.capture.simulate.plan import plan_captures
from uhdm_tools.capture.simulate.presets import SCREENS, Screen
from uhdm_tools.capture.simulate.projection import Lens, RollingShutter, View, is_inside, make_grid
from uhdm_tools.capture.simulate.render import render_photo
from uhdm_tools.capture.simulate.run import simulate_photos
from uhdm_tools.capture.simulate.settings import EffectKind, FaultKind, SimulateSettings
from uhdm_tools.capture.simulate.truth import read_truths
from uhdm_tools.core.errors import UserError
from uhdm_tools.imaging.read import read_metadata, read_photo
from uhdm_tools.imaging.write import write_image


def make_plan(sources=("a.png", "b.png"), **changes):
    return plan_captures(SimulateSettings(sources="in", out="out", **changes), [Path(source) for source in sources])


def decode_photo(photo):
    return cv2.imdecode(np.frombuffer(photo.jpeg, np.uint8), cv2.IMREAD_COLOR_RGB).astype(np.float32)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    for seed in range(2):
        blocks = np.random.default_rng(seed).integers(30, 220, (27, 48, 3), np.uint8)
        write_image(directory / f"blocks {seed}.png", np.kron(blocks, np.ones((20, 20, 1), np.uint8)))
    return directory


def test_annotation_locates_source_points_in_the_upright_photo(tmp_path):
    dots = make_grid(np.arange(40.3, 1100, 60), np.arange(40.6, 600, 60)).reshape(-1, 2)
    weights_x, weights_y = (
        np.exp(-((np.arange(n)[:, None] - position) ** 2) / 12) for n, position in zip((1120, 630), dots.T, strict=True)
    )
    intensity = np.uint8(200 * (weights_y @ weights_x.T) ** (1 / 2.2))
    write_image(tmp_path / "in/dots.png", np.dstack([intensity] * 3))
    simulate_photos(
        SimulateSettings(
            sources=tmp_path / "in",
            out=tmp_path / "out",
            count=8,
            hand_held=True,
            screens=tuple(SCREENS),
            moire="weak",
            scale=0.25,
        )
    )
    annotations = read_truths(tmp_path / "out")
    assert {annotation.view.orientation for annotation in annotations} == {1, 3, 6}
    for annotation in annotations:
        green = (read_photo(tmp_path / "out" / annotation.photo)[..., 1] / 255) ** 2.2
        assert green.shape[::-1] == annotation.view.photo_size
        green = ndimage.gaussian_filter(green, 2)
        expected = annotation.source_to_photo(dots)
        errors = []
        for x, y in expected[is_inside(expected, annotation.view.photo_size, 25)]:
            left, top = round(x) - 20, round(y) - 20
            patch = green[top : top + 41, left : left + 41]
            row, column = ndimage.center_of_mass(np.maximum(patch - 0.1 * patch.max(), 0))
            errors.append((left + column - x, top + row - y))
        assert np.abs(np.mean(errors, 0)).max() < 0.08
        assert np.abs(errors).mean() < 0.1


def test_sampling_equals_a_direct_sum_over_every_stripe():
    screen = Screen("test", 40, 30, 40, gamma=1, black_level=0)
    magnification, blur = 1.9, 0.5
    view = View((48, 32), 1, Lens(100 * magnification), RollingShutter(), (0.3, 0.2, -100), (0, 0, 0.05), screen)
    panel = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    planes = sample_panel(panel, view, np.full(NodeGrid((48, 32)).get_points().shape[:2], blur), (1, 1))

    def integrate_stripe(distance, aperture):
        sigma, inside = blur / magnification, np.linspace(-aperture / 2, aperture / 2, 101)
        return np.exp(-0.5 * ((distance[..., None] - inside) / sigma) ** 2).mean(-1) / (sigma * np.sqrt(2 * np.pi))

    for plane, (x, y, channel) in zip(planes, BAYER_SITES, strict=True):
        sites = make_grid(np.arange(x, 48, 2), np.arange(y, 32, 2))
        position = view.sensor_to_screen(
            (sites - (24, 16)) * (1 + (channel - 1) * LATERAL_CHROMATIC_ABERRATION) + (24, 16)
        )
        weights_x = integrate_stripe(position[..., :1] - np.arange(40) - (channel - 1) / 3, STRIPE_WIDTH)
        weights_y = integrate_stripe(position[..., 1:] - np.arange(30), STRIPE_HEIGHT)
        assert plane == pytest.approx(
            np.einsum("yxi,yxj,ij->yx", weights_y, weights_x, panel[..., channel] / 255), abs=0.035
        )


def test_uniform_gray_aliases_to_color_bands_unless_defocused(tmp_path):
    write_image(tmp_path / "gray.png", np.full((90, 160, 3), 160, np.uint8))
    (capture,) = make_plan([tmp_path / "gray.png"], framing="fill", moire="strong", screens="lg-27ul650", scale=0.15)

    def measure_bands(blur_px):
        photo = decode_photo(render_photo(replace(capture, viewpoint=replace(capture.viewpoint, blur_px=blur_px))))
        return cv2.blur(photo[..., 0] - photo[..., 1], (3, 3)).std()

    assert measure_bands(capture.viewpoint.blur_px) > 10
    assert measure_bands(1.2) < 2


@given(st.integers(0, 10**6))
def test_view_satisfies_its_framing_and_is_invertible(seed):
    for capture in make_plan(seed=seed, count=4, hand_held=True, screens=tuple(SCREENS)):
        view = capture.viewpoint.view
        screen_size = view.screen.width, view.screen.height
        frame = make_grid(*(np.linspace(0, length - 1, 5) for length in view.photo_size))
        if capture.viewpoint.framing == "fill":
            assert is_inside(view.photo_to_screen(frame), screen_size).all()
        else:
            panel = make_grid(*(np.linspace(0, length - 1, 5) for length in screen_size))
            assert is_inside(view.screen_to_photo(panel), view.photo_size).all()
        assert view.screen_to_photo(view.photo_to_screen(frame)) == pytest.approx(frame, abs=1e-3)


@pytest.mark.parametrize(
    ("screen", "framing", "min_error_px", "max_error_px"),
    [("lg-27ul650", "fill", 2, 8), ("curved-1800r", "whole", 15, 90)],
)
def test_projection_is_not_a_homography(screen, framing, min_error_px, max_error_px):
    residuals = []
    for capture in make_plan(count=9, hand_held=True, screens=screen, framing=framing):
        view = capture.viewpoint.view
        panel = make_grid(np.linspace(0, 3839, 15), np.linspace(0, 2159, 9)).reshape(-1, 1, 2)
        photo = view.screen_to_photo(panel)
        is_visible = is_inside(photo[:, 0], view.photo_size)
        panel, photo = panel[is_visible], photo[is_visible]
        fitted = cv2.perspectiveTransform(panel, cv2.findHomography(panel, photo)[0])
        residuals.append(np.percentile(np.linalg.norm(fitted - photo, axis=-1), 95))
    assert min_error_px < np.median(residuals) < max_error_px


def test_viewpoint_changes_every_ten_captures_unless_hand_held():
    def list_poses(**changes):
        return [capture.viewpoint.view.position_mm for capture in make_plan(count=30, **changes)]

    assert [len(set(list_poses()[start : start + 10])) for start in (0, 10, 20)] == [1, 1, 1]
    assert len(set(list_poses())) == 3
    assert len(set(list_poses(hand_held=True))) == 30


def test_thirty_captures_cover_three_phones_and_screens():
    viewpoints = [capture.viewpoint for capture in make_plan(count=30)]
    assert {(v.camera.model, *v.view.sensor_size) for v in viewpoints} == {
        ("iPhone XR", 4032, 3024),
        ("iPhone 13", 4032, 3024),
        ("Redmi K30 Pro", 4624, 3472),
    }
    assert sorted({v.view.screen.name: v.view.screen.height for v in viewpoints}.values()) == [1080, 2160, 2160]


def test_fault_fraction_is_met_with_each_kind_once():
    faults = [capture.fault for capture in make_plan(count=28, spoilt=0.25) if capture.fault]
    assert sorted(faults) == sorted(get_args(FaultKind))


@pytest.mark.parametrize(("kind", "framing"), list(product(get_args(FaultKind), ["fill", "whole"])))
def test_fault_is_visible_inside_its_annotated_box(sources, kind, framing):
    (capture,) = make_plan(
        sorted(sources.iterdir()), count=1, spoilt=1, faults=kind, framing=framing, scale=0.15, seed=2
    )
    photo = render_photo(capture)
    change = cv2.blur(
        np.abs(decode_photo(photo) - decode_photo(render_photo(replace(capture, fault=None)))).max(-1), (5, 5)
    )
    x, y, width, height = photo.fault.box
    rows, columns = np.nonzero(change > 0.6 * change.max())
    assert photo.fault.kind == kind
    assert change.max() > 20
    assert is_inside(np.c_[columns - x, rows - y], (width, height), -3).mean() > 0.9
    on_screen = capture.viewpoint.view.photo_to_screen(np.argwhere(change > 15)[:, ::-1])
    assert is_inside(photo.placement.screen_to_source(on_screen), photo.placement.source_size).sum() > 50


def test_each_effect_changes_the_pixels_and_the_file_name(sources, tmp_path):
    def simulate(*effects):
        settings = SimulateSettings(sources=sources, out=tmp_path, count=1, scale=0.08, effects=effects, workers=1)
        (path,) = simulate_photos(settings).photos
        return path.name, path.read_bytes()

    names, contents = zip(simulate(), *(simulate(effect) for effect in get_args(EffectKind)), strict=True)
    assert len(set(names)) == len(set(contents)) == 1 + len(get_args(EffectKind))


def test_command_is_repeatable_resumes_and_overwrites_nothing(uhdm, sources, tmp_path):
    def read_photos(directory):
        return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.jpg")}

    first, second = tmp_path / "first", tmp_path / "second"
    command = ("simulate", "--sources", sources, "--scale", 0.08, "--cameras", "iphone-13", "--workers", 1, "--out")
    assert "Next: uhdm align" in uhdm(*command, first).output
    first_photos = read_photos(first)
    annotation = read_truths(first)[0]
    assert (annotation.source, Path(annotation.photo).parent.name) == ("blocks 0.png", annotation.view.screen.name)
    assert read_metadata(first / annotation.photo).camera == "Apple iPhone 13"
    (first / annotation.photo).unlink()
    assert "1 already present" in uhdm(*command, first).output
    assert read_photos(first) == first_photos
    uhdm(*command, first, "--seed", 1)
    assert len(read_truths(first)) == 4
    assert read_photos(first).items() > first_photos.items()
    assert "--sources" in uhdm("simulate", "--sources", second, "--out", second / "photos", ok=False).output


def test_damaged_source_is_reported_and_skipped(uhdm, tmp_path):
    write_image(tmp_path / "in/good.png", np.full((1, 1, 3), 200, np.uint8))
    (tmp_path / "in/cut.png").write_bytes(b"\x89PNG")
    result = uhdm("simulate", "--sources", tmp_path / "in", "--out", tmp_path / "out", "--scale", 0.05, ok=False)
    assert "cut.png" in result.output
    assert [annotation.source for annotation in read_truths(tmp_path / "out")] == ["good.png"]


@pytest.mark.parametrize(("text", "cause"), [("{", "damaged"), ('{"format_version": 99}', "newer release")])
def test_invalid_annotation_error_names_the_cause(tmp_path, text, cause):
    (tmp_path / "truth").mkdir()
    (tmp_path / "truth/SIM_0_0001.json").write_text(text, encoding="utf-8")
    with pytest.raises(UserError, match=cause):
        read_truths(tmp_path)
