"""Readers that load each label format into an AnnotationIndex."""
