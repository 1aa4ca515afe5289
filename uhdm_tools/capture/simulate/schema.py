"""The stored keys of the simulator's records, which are independent of their Python names.

They appear in annotation files and in the plan digest of file names: a changed key would duplicate every photo.
"""

from typing import Any

# By class name: the stored type name, and the stored keys in order. `key:attribute` marks a differing attribute name.
_SCHEMAS = {
    "CaptureSpec": ("Shot", "number source viewpoint seed fault fades_to"),
    "Viewpoint": ("Viewpoint", "number camera view framing moire blur_px seed"),
    "Camera": ("Camera", "make model width height focal_35mm noise contrast saturation sharpening jpeg_quality"),
    "Screen": ("Screen", "name width height width_mm radius_mm gamma white black_level"),
    "View": ("View", "sensor_size orientation lens shutter position_mm camera_to_world screen"),
    "Lens": ("Lens", "focal_px centre_offset:center_offset radial tangential"),
    "RollingShutter": ("RollingShutter", "sweep tremor cycles phase"),
    "Placement": ("Placement", "source_size origin size"),
    "InjectedFault": ("Fault", "kind box amount"),
    "Annotation": ("Truth", "photo source camera viewpoint framing moire view placement fault"),
}


def format_plan(value: Any) -> str:
    """Return the canonical text of a list of `CaptureSpec`, or of any part of one, for hashing."""
    if isinstance(value, list):
        return f"[{', '.join(map(format_plan, value))}]"
    if type(value).__name__ not in _SCHEMAS:
        return repr(value)
    members = (f"{key}={format_plan(getattr(value, name))}" for key, name in _get_attributes(type(value)).items())
    return f"{_SCHEMAS[type(value).__name__][0]}({', '.join(members)})"


def encode_record(record: Any) -> dict[str, Any]:
    """Return the members of `record` by stored key. Pass it to `json.dumps` as `default` for nested records."""
    return {key: getattr(record, name) for key, name in _get_attributes(type(record)).items()}


def decode_record[Record](record_type: type[Record], members: dict[str, Any], **nested_records: Any) -> Record:
    """Invert `encode_record`. `nested_records` gives the members that are records themselves, already decoded."""
    values = {name: members[key] for key, name in _get_attributes(record_type).items()}
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
    return record_type(**values | nested_records)


def _get_attributes(record_type: type) -> dict[str, str]:
    entries = (entry.partition(":") for entry in _SCHEMAS[record_type.__name__][1].split())
    return {key: name or key for key, _, name in entries}
