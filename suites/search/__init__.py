"""One kernel's search: checking units, and confirming, shrinking and counting what fails."""
