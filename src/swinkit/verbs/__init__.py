"""One file for each public function. It checks the options, and joins the layers below."""
