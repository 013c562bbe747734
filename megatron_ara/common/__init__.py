"""What every step needs: errors, safe writes, progress, and Hugging Face folders."""
