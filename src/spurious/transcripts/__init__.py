"""Reading, sampling, masking and preprocessing of transcripts."""
