"""OGIP files: spectra (PHA, memo OGIP/92-007) and their responses (RMF and ARF, memo CAL/GEN/92-002)."""
