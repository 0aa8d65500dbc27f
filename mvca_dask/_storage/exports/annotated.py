"""Where scanpy looks for results in an AnnData."""


def slot_of(result: str, key: str) -> tuple[str, str]:
    if result in ("scores", "memberships"):
        return "obsm", f"X_{key}"
    return "obs", key if result == "labels" else f"{key}_{result}"


def vectors_slot(key: str) -> str:
    """Return the name in `varm` of the components or centres."""
    return "PCs" if key == "pca" else key
