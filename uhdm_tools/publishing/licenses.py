"""The license identifiers that the Hugging Face Hub accepts in a dataset card.

From https://huggingface.co/docs/hub/repositories-licenses, without the licenses of individual models.
"""

import difflib
import re

from uhdm_tools.core.errors import UserError

HUB_LICENSES = (
    *("cc", "cc0-1.0", "cc-by-2.0", "cc-by-2.5", "cc-by-3.0", "cc-by-4.0", "cc-by-sa-3.0", "cc-by-sa-4.0"),
    *("cc-by-nc-2.0", "cc-by-nc-3.0", "cc-by-nc-4.0", "cc-by-nd-4.0", "cc-by-nc-nd-3.0", "cc-by-nc-nd-4.0"),
    *("cc-by-nc-sa-2.0", "cc-by-nc-sa-3.0", "cc-by-nc-sa-4.0"),
    *(
        "c-uda",
        "cdla-sharing-1.0",
        "cdla-permissive-1.0",
        "cdla-permissive-2.0",
        "etalab-2.0",
        "odc-by",
        "odbl",
        "pddl",
    ),
    *("apache-2.0", "mit", "afl-3.0", "artistic-2.0", "bsl-1.0", "bsd", "bsd-2-clause", "bsd-3-clause"),
    *("bsd-3-clause-clear", "ecl-2.0", "epl-1.0", "epl-2.0", "eupl-1.1", "isc", "lppl-1.3c", "ms-pl", "mpl-2.0"),
    *("agpl-3.0", "gfdl", "gpl", "gpl-2.0", "gpl-3.0", "lgpl", "lgpl-2.1", "lgpl-3.0", "lgpl-lr"),
    *("osl-3.0", "postgresql", "ofl-1.1", "ncsa", "unlicense", "wtfpl", "zlib"),
    *("openrail", "openrail++", "bigscience-openrail-m", "creativeml-openrail-m", "bigcode-openrail-m"),
    *("bigscience-bloom-rail-1.0", "unknown", "other"),
)
# Common and SPDX spellings that can mean only one identifier.
_SYNONYMS = {"cc0": "cc0-1.0", "odbl-1.0": "odbl", "odc-by-1.0": "odc-by", "pddl-1.0": "pddl", "c-uda-1.0": "c-uda"}


def normalize_license(text: str) -> str:
    """Return the Hub's identifier for `text`, such as cc-by-4.0 for "CC BY 4.0". Raise `UserError` if it has none."""
    identifier = re.sub(r"[\s_-]+", "-", text.strip().lower())
    identifier = _SYNONYMS.get(identifier, identifier)
    if identifier not in HUB_LICENSES:
        suggestions = difflib.get_close_matches(identifier, HUB_LICENSES) or ["cc-by-4.0"]
        raise UserError(
            f"--license {text!r} is not an identifier that the Hugging Face Hub accepts: use one such as "
            f"{', '.join(suggestions)}, or use other and add a LICENSE file to the export."
        )
    return identifier
