"""What the compiler reports: `explain`, IR dumps, roofline bounds and the HTML report."""
