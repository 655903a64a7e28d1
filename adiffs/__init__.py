"""Known problems by architecture, the release gate and the reports. None of it needs torch."""
