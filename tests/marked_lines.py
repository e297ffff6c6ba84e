"""A test kernel marks the lines that an error must name with a comment."""

import linecache


def marks(*sites):
    """The comment on each of these lines, or the whole line where it has none."""
    return {linecache.getline(site.file, site.line).rpartition("# ")[2].strip() for site in sites if site}
