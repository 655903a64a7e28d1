"""What a watch writes: its log, its page, a suite and the calls that failed."""
