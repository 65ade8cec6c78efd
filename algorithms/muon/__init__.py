"""Muon: orthogonalised momentum for matrices, NAdamW for the rest."""
