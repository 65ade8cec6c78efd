"""Click prediction with DLRM-small."""
