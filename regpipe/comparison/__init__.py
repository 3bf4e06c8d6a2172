"""Methods side by side on a cohort: tables, tests and plots."""
