"""Pictures of attention: the HTML page and Matplotlib figures."""
