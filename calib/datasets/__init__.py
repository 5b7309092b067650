"""Labelled image data sets on disk, such as PASCAL VOC, YOLO and COCO."""
