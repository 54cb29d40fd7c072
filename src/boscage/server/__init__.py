"""The HTTP server behind `boscage serve`: the scoring API and the review page."""

from boscage.utils.optional_dependencies import require_extra

require_extra("serve", "Serving")
