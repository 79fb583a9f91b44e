"""From a results directory to typed findings. Sentences about them are the report package's job."""
