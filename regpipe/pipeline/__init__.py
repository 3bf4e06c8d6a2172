"""The Python behind the Nextflow pipeline's steps, and starting Nextflow."""
