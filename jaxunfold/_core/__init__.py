"""Arrays, pytrees, linear algebra and tables for display. Nothing here knows any physics."""
