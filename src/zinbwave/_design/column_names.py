"""What the name of an `obs` column suggests. A name only resolves what the structure of `obs` leaves ambiguous."""

import re

_DONORS = "donor|patient|subject|individual|participant|animal|mouse|mice"
_SAMPLES = "(?:bio)?sample|replicate|bio ?rep|orig ident"
_CLUSTERINGS = "leiden|louvain|k ?means|phenograph|snn res|(?:sub)?clust(?:ers?|ering)?"
_CELL_TYPES = "cell ?(?:sub)?(?:type|state|class|ontology)s?|annot(?:ations?)?"
_GUIDES = "guide|target|sg ?rna|g ?rna"
#: "donor_id" names donors, but "donor_sex" does not.
_IDENTIFIER = "s?(?: ?(?:ids?|uuid|name|number|num|no|code|label))?$"


def is_donor_name(name: object) -> bool:
    return _matches(name, f"(?:{_DONORS}){_IDENTIFIER}")


def is_sample_name(name: object) -> bool:
    """True for donors too."""
    return _matches(name, f"(?:{_DONORS}|{_SAMPLES}){_IDENTIFIER}")


def is_clustering_name(name: object) -> bool:
    return _matches(name, rf"(?:{_CLUSTERINGS})\b")


def is_guide_name(name: object) -> bool:
    return _matches(name, rf"(?:{_GUIDES})s?\b")


def is_identity_name(name: object) -> bool:
    """A bare "state" is a cell identity, but "disease_state" is a condition."""
    return (
        is_clustering_name(name) or is_guide_name(name) or _matches(name, rf"(?:{_CELL_TYPES}|^states?$)\b")
    )


def _matches(name: object, pattern: str) -> bool:
    """At the start of any word of a name such as "donor_id", "PatientID" or "orig.ident"."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_\d]+", " ", str(name)).lower().strip()
    return re.search(rf"\b{pattern}", words) is not None
