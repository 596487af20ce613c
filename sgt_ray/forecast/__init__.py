"""`sgt plan`: a forecast of what a build will come to, without Ray."""
