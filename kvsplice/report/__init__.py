"""What spans the features: the HTML report, exports, and merging folders."""
