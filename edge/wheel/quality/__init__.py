"""Signal checks, the noise floor and gain calibration."""
