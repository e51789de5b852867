"""What a run says about its tests: labels on pytest's reports, the summary and the report files."""
