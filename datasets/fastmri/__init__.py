"""fastMRI's single-coil knee scans."""
